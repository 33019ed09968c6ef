// Includes all of the core library. Only <taper/embedded.h>, <taper/extension.h> and the headers of the other
// libraries (GPU, distributed and hipify) must be included separately.
#pragma once

#include <taper/autocast.h>
#include <taper/autograd.h>
#include <taper/cancel.h>
#include <taper/compile.h>
#include <taper/data.h>
#include <taper/fake.h>
#include <taper/flops.h>
#include <taper/func.h>
#include <taper/indexing.h>
#include <taper/io.h>
#include <taper/library.h>
#include <taper/limits.h>
#include <taper/lora.h>
#include <taper/nn.h>
#include <taper/ops.h>
#include <taper/optim.h>
#include <taper/profiler.h>
#include <taper/program.h>
#include <taper/quantize.h>
#include <taper/settings.h>
#include <taper/tensor.h>
