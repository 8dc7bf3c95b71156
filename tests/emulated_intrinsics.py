"""Teach `cuda_emulator` the instructions of `scfast_kernels.cuda.intrinsics`.

The approximate instructions get about the largest error that the PTX manual allows, with a sign
that depends on the argument's last bit.
"""

import cuda_emulator

_DEFINITIONS = """
declare float @exp2f(float)
declare float @log2f(float)
define float @add_error(float %value, float %argument, float %error) {
  %bits = bitcast float %argument to i32
  %is_odd = trunc i32 %bits to i1
  %negated = fneg float %error
  %signed = select i1 %is_odd, float %negated, float %error
  %result = fadd float %value, %signed
  ret float %result
}
define float @emulate_exp2(float %x) {
  %exact = call float @exp2f(float %x)
  %error = fmul float %exact, 0x3E80000000000000  ; 2^-23
  %result = call float @add_error(float %exact, float %x, float %error)
  ret float %result
}
define float @emulate_reciprocal(float %x) {
  %exact = fdiv float 1.0, %x
  %error = fmul float %exact, 0x3E70000000000000  ; 2^-24
  %result = call float @add_error(float %exact, float %x, float %error)
  ret float %result
}
define float @emulate_log2(float %x) {
  %exact = call float @log2f(float %x)
  %magnitude = call float @llvm.fabs.f32(float %exact)
  %is_small = fcmp olt float %magnitude, 1.0
  %unit = select i1 %is_small, float 1.0, float %magnitude
  %error = fmul float %unit, 0x3E90000000000000  ; 2^-22
  %result = call float @add_error(float %exact, float %x, float %error)
  ret float %result
}
define float @emulate_bits_to_float(i32 %bits) {
  %result = bitcast i32 %bits to float
  ret float %result
}
define void @emulate_prefetch(ptr %pointer, i64 %index) {
  ret void
}
define float @emulate_shuffle_xor(float %value, i32 %lane_mask) {
  %bits = bitcast float %value to i32
  %other = call i32 @emulate_shuffle(i32 -1, i32 3, i32 %bits, i32 %lane_mask)
  %result = bitcast i32 %other to float
  ret float %result
}
"""


def install():
    cuda_emulator._ADAPTERS += _DEFINITIONS
    cuda_emulator._INSTRUCTIONS |= {
        "ex2.approx": ("emulate_exp2", "float @{}(float)"),
        "rcp.approx": ("emulate_reciprocal", "float @{}(float)"),
        "lg2.approx": ("emulate_log2", "float @{}(float)"),
        "mov.b32": ("emulate_bits_to_float", "float @{}(i32)"),
        "prefetch.global": ("emulate_prefetch", "void @{}(ptr, i64)"),
        "shfl.sync.bfly": ("emulate_shuffle_xor", "float @{}(float, i32)"),
    }
