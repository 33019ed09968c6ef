# Translating CUDA to HIP while a project is configured.
include_guard(GLOBAL)
