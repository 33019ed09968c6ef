// All of Taper's public interface. Names in taper::detail carry no promise.
#pragma once

#include <taper/io.h>
#include <taper/ops.h>
#include <taper/program.h>
#include <taper/settings.h>
#include <taper/tensor.h>
