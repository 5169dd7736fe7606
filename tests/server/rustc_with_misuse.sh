#!/bin/sh
# A rustc wrapper for soundness.rs. It adds tests/misuse to the module.
exec "$@" --cfg safestr_misuse
