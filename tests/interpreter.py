"""Spares Triton's interpreter the work that it repeats or throws away. No kernel's arithmetic changes."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter


def _patch_the_language_once_a_launch():
    """The interpreter would patch it anew for every call within a kernel."""
    patched, patch, launch = {}, interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _work_out_each_type_once():
    """Every operation would derive its result's shape, size and NumPy dtype from the Triton type again."""
    blocks, tensors, numpy_dtypes = {}, {}, {}
    new_block, new_tensor, numpy_dtype = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype

    def block(self, element_ty, shape):
        key = element_ty.name, *shape
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def known_numpy_dtype(type):
        if type.name not in numpy_dtypes:
            numpy_dtypes[type.name] = numpy_dtype(type)
        return numpy_dtypes[type.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = block, tensor, known_numpy_dtype


def speed_up_the_interpreter():
    _patch_the_language_once_a_launch()
    _work_out_each_type_once()
    # It repeats each integer operation in 64 bits, for an assertion that it drops unless its `debug` option is on.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
