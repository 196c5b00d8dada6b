"""Spares Triton's interpreter two chores that take half of its time and change no result."""

import dataclasses

from triton.runtime import interpreter


def install():
    # Without `debug`, it works out whether each integer operation overflows and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language for each call of a device function, though that depends on the function's module alone
    # and holds until the launch ends.
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
