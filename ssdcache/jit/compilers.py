"""Spares a first run the work of numba's compiler that kernels gain nothing from.

Numba optimises each function three times and makes machine code of it, and does all that again
at every level of nesting. Here a helper goes only as far as LLVM's text, and a kernel is optimised
once, with its helpers inside it.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.typed_passes import NopythonTypeInference

_WRAPPER = "_ZN7cpython"  # how the name starts of the function that unpacks Python's arguments


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """Skips the passes over each function on its own."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Unoptimised(_Library):
    @property
    def codegen(self) -> Any:
        """Its environment is set once it is part of a kernel."""
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _OptimisedOnce(_Library):
    def _optimize_final_module(self) -> None:
        # The wrapper is often the larger part, and does little but call Python's own functions.
        for function in self._final_module.functions:
            if function.name.startswith(_WRAPPER):
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = True
        # Loops here are short or wait for memory, so more copies of them are no faster.
        tuning.loop_unrolling = tuning.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


@register_pass(mutates_CFG=True, analysis_only=False)
class _AllowingViews(NopythonTypeInference):  # type: ignore[misc]
    """Numba lets only a function that counts references return a view, lest it outlive its array.

    Only a kernel's helpers do not count, and its arrays outlive it. Counting would double the time
    of a small step.
    """

    _name = "ssdcache_allowing_views"

    def run_pass(self, state: Any) -> bool:
        context = state.targetctx
        state.targetctx = context.subtarget(enable_nrt=True)
        super().run_pass(state)
        state.targetctx = context
        return True


class KernelCompiler(Compiler):  # type: ignore[misc]
    library_class: type[_Library] = _OptimisedOnce

    def compile_extra(self, function: Any) -> Any:
        library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(function)


class HelperCompiler(KernelCompiler):
    library_class = _Unoptimised

    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [
            (_AllowingViews if each is NopythonTypeInference else each, description)
            for each, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
