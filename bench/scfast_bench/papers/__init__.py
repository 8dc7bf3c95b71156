"""`scfast bench papers`: the tables of the papers whose models scfast has, beside their figures."""
