"""A CUDA driver that runs kernels on the CPU, from the LLVM IR that numba-cuda gives to NVVM.

Unlike numba's simulator it runs the compiled types and the real parameter layout, with whole warps
and several blocks, at native speed. `cuda_emulator.c` has the scheduler and the instructions.
"""

import ctypes
import re
import subprocess
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from llvmlite import binding as llvm

from scfast_kernels.cuda import driver, toolkit

_SUMS = "{float, float, float, float}"
_ADAPTERS = f"""
declare i32 @emulate_shuffle(i32, i32, i32, i32)
declare i32 @emulate_ballot(i32, i32)
declare void @emulate_product(ptr, ptr)
define {{i32, i1}} @emulate_shfl_sync_i32(i32 %mask, i32 %mode, i32 %value, i32 %lane, i32 %end) {{
  %result = call i32 @emulate_shuffle(i32 %mask, i32 %mode, i32 %value, i32 %lane)
  %pair = insertvalue {{i32, i1}} zeroinitializer, i32 %result, 0
  ret {{i32, i1}} %pair
}}
define {{i32, i1}} @emulate_vote_sync(i32 %mask, i32 %mode, i1 %predicate) {{
  %bit = zext i1 %predicate to i32
  %ballot = call i32 @emulate_ballot(i32 %mask, i32 %bit)
  %any = icmp ne i32 %ballot, 0
  %partial = insertvalue {{i32, i1}} zeroinitializer, i32 %ballot, 0
  %pair = insertvalue {{i32, i1}} %partial, i1 %any, 1
  ret {{i32, i1}} %pair
}}
define i32 @emulate_append_sign_bit(i32 %mask, i32 %word) {{
  %result = call i32 @llvm.fshl.i32(i32 %mask, i32 %word, i32 1)
  ret i32 %result
}}
define {_SUMS} @emulate_mma({", ".join(f"i32 %v{i}" for i in range(10))}) {{
  %p0 = alloca i32, i32 10
  {" ".join(f"%p{i} = getelementptr i32, ptr %p0, i32 {i}" for i in range(1, 10))}
  {" ".join(f"store i32 %v{i}, ptr %p{i}" for i in range(6))}
  {" ".join(f"store float %v{i}, ptr %p{i}" for i in range(6, 10))}
  call void @emulate_product(ptr %p0, ptr %p6)
  %result = load {_SUMS}, ptr %p6
  ret {_SUMS} %result
}}
""".replace("i32 %v6, i32 %v7, i32 %v8, i32 %v9", "float %v6, float %v7, float %v8, float %v9")
# The function that replaces inline PTX with each mnemonic, and its declaration.
_INSTRUCTIONS = {
    "mma.sync": ("emulate_mma", f"{_SUMS} @{{}}({'i32, ' * 6}float, float, float, float)"),
    "shf.l.wrap": ("emulate_append_sign_bit", "i32 @{}(i32, i32)"),
    "cp.async.cg": ("emulate_copy", "void @{}(ptr, ptr)"),
    "cp.async.wait_all": ("emulate_wait_for_copies", "void @{}()"),
    "nanosleep": ("emulate_nanosleep", "void @{}(i32)"),
}


def _translate_module(text):
    """Parse NVVM IR for the host, with calls to the runtime instead of GPU instructions."""
    declarations = set()

    def replace_instruction(match):
        name, declaration = next(pair for key, pair in _INSTRUCTIONS.items() if key in match[1])
        declarations.add("declare " + declaration.replace("@{}", f"@{name}"))
        return f"@{name}"

    text = re.sub(r'asm (?:sideeffect)? *"([^"]*)", *"[^"]*" *', replace_instruction, text)
    text = re.sub(r'^declare .*sreg\.\w+\.[yz]".*$', "", text, flags=re.MULTILINE)
    text = re.sub(r'call .*sreg\.n\w+\.[yz]"\(\).*', "add i32 1, 0", text)  # grids have one axis
    text = re.sub(r'call .*sreg\.\w+\.[yz]"\(\).*', "add i32 0, 0", text)
    text = re.sub(
        r"llvm\.nvvm\.(?:read\.ptx\.sreg\.)?([\w.]+)",
        lambda match: "emulate_" + match[1].replace(".", "_"),
        text,
    )
    text = re.sub(r"^(target |!nvvm).*$", "", text, flags=re.MULTILINE)
    text = re.sub(r"(addrspace\(3\) global .* undef)", r'\1, section "shared_memory"', text)
    text = re.sub(r'"__nv_ffsll"', "ffsll", text)
    text = re.sub(r'"__nv_(\w+)"', r"\1", text)
    return llvm.parse_assembly("\n".join([text, *declarations]))


def _create_entry(function):
    """A function that calls the kernel, given the addresses of its parameters."""
    kinds = [str(argument.type) for argument in function.arguments]
    loads = "\n".join(
        f"%s{i} = getelementptr ptr, ptr %parameters, i32 {i}\n"
        f"%p{i} = load ptr, ptr %s{i}\n%v{i} = load {kind}, ptr %p{i}"
        for i, kind in enumerate(kinds)
    )
    values = ", ".join(f"{kind} %v{i}" for i, kind in enumerate(kinds))
    return f"""
@padding = global i8 undef, section "shared_memory"
@__start_shared_memory = external hidden global i8
@__stop_shared_memory = external hidden global i8
@shared_bounds = global [2 x ptr] [ptr @__start_shared_memory, ptr @__stop_shared_memory]
declare void @"{function.name}"({", ".join(kinds)})
define void @run_kernel(ptr %parameters) {{
{loads}
call void @"{function.name}"({values})
ret void
}}"""


class Emulator:
    """Replaces the driver. Each kernel is also compiled to machine code for `capability`."""

    def __init__(self, capability=(9, 0)):
        self.capability = capability
        self.ptx_by_body = {}
        self._directory = TemporaryDirectory()
        self._kernels = []
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._machine = llvm.Target.from_default_triple().create_target_machine(
            opt=1, reloc="pic", codemodel="small"
        )
        source = Path(__file__).with_suffix(".c")
        self._runtime = self._build_library(source, "-O3", "-fcf-protection=none", is_global=True)

    def _build_library(self, source, *options, is_global=False):
        path = Path(self._directory.name) / f"{source.stem}.so"
        command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *options, source, "-o", path, "-lm"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(path, ctypes.RTLD_GLOBAL if is_global else ctypes.RTLD_LOCAL)

    def _compile_for_host(self, modules):
        (name,) = re.findall(r'@"([^"]+)", !"kernel"', "\n".join(modules))
        module = _translate_module(modules[0])
        for text in modules[1:]:
            module.link_in(_translate_module(text))
        module.link_in(llvm.parse_assembly(_ADAPTERS + _create_entry(module.get_function(name))))
        module.triple = self._machine.triple
        module.data_layout = str(self._machine.target_data)
        for function in module.functions:
            if not function.is_declaration and function.name != "run_kernel":
                function.linkage = "internal"
        builder = llvm.create_pass_builder(self._machine, llvm.PipelineTuningOptions(1))
        builder.getModulePassManager().run(module, builder)
        path = Path(self._directory.name) / f"kernel{len(self._kernels)}.o"
        path.write_bytes(self._machine.emit_object(module))
        return self._build_library(path)

    def load_kernel(self, body, parameters, launch_bounds):
        nvvm = import_module("numba.cuda.cudadrv.nvvm")
        compile_ir = nvvm.compile_ir
        modules = []

        def record_modules(texts, **options):
            modules.extend(texts)
            return compile_ir(texts, **options)

        nvvm.compile_ir = record_modules
        try:
            ptx = toolkit.ptx(body, parameters, launch_bounds, self.capability)
        finally:
            nvvm.compile_ir = compile_ir
        assert toolkit.machine_code(ptx, self.capability).startswith(b"\x7fELF")
        self.ptx_by_body[body] = ptx
        self._kernels.append(self._compile_for_host(modules))
        return len(self._kernels) - 1

    def launch(self, handle, block_count, block_size, _stream, parameters, is_cooperative=False):
        kernel = self._kernels[handle]
        start, stop = (ctypes.c_long * 2).in_dll(kernel, "shared_bounds")
        memory = map(ctypes.c_long, (parameters, start, stop - start))
        self._runtime.launch(kernel.run_kernel, block_count, block_size, is_cooperative, *memory)

    def launch_cooperative(self, handle, *arguments):
        block_count, _, _, block_size, _, _, _, stream, parameters = arguments
        self.launch(handle, block_count, block_size, stream, parameters, is_cooperative=True)

    def install(self, cupy):
        toolkit.loaded = self.load_kernel
        driver.launch = self.launch
        driver.capability = lambda: self.capability
        cupy.cuda.driver = SimpleNamespace(launchCooperativeKernel=self.launch_cooperative)
