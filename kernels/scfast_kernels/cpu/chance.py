"""The mutual information that two labellings share by chance (Vinh, Epps and Bailey 2010)."""

import math

from scfast_kernels.jit import Array, compiled

Margin = tuple[Array, Array]  # the distinct sizes of clusters, and how many have each


@compiled
def expected_information(rows: Margin, columns: Margin, log_factorial: Array) -> float:
    n, total, f = len(log_factorial) - 1, 0.0, log_factorial
    for i, a in enumerate(rows[0]):
        for j, b in enumerate(columns[0]):
            # The overlap is hypergeometric, and has no mass that counts outside this window.
            mean, fixed = a * b / n, f[a] + f[b] + f[n - a] + f[n - b] - f[n]
            reach = 12 * math.sqrt(mean) + 40
            for m in range(max(1, a + b - n, int(mean - reach)), min(a, b, int(mean + reach)) + 1):
                chance = math.exp(fixed - f[m] - f[a - m] - f[b - m] - f[n - a - b + m])
                total += rows[1][i] * columns[1][j] * chance * m / n * math.log(m / mean)
    return total
