// Adapters in the C API. Each function edits a clone, since a handle's descriptions must stay valid.
#include <taper/lora.h>

#include "capi/boundary.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

taper_status taper_lora_add(const taper_program* program, const char* const* targets, size_t target_count,
                            const taper_lora_options* options, taper_program** adapted) {
  return create_program(adapted, [&] {
    std::vector<std::string> names;
    for (const char* target : given(targets, target_count, "targets"))
      names.emplace_back(given(target, "target"));
    const taper_lora_options chosen = read_options(options, "taper_lora_options");
    const lora::Options defaults;
    return lora::add(program_of(program).clone(), names,
                     {.rank = chosen.rank == 0 ? defaults.rank : chosen.rank,
                      .alpha = chosen.alpha == 0 ? defaults.alpha : chosen.alpha,
                      .dropout = chosen.dropout,
                      .use_rslora = chosen.use_rslora != 0});
  });
}

taper_status taper_lora_load(const taper_program* program, const char* folder, int32_t trainable,
                             taper_program** adapted) {
  return create_program(adapted, [&] {
    return lora::load(program_of(program).clone(), given(folder, "folder"), trainable != 0);
  });
}

taper_status taper_lora_save(const taper_program* program, const char* folder) {
  return guarded([&] { lora::save(program_of(program), given(folder, "folder")); });
}

taper_status taper_lora_merge(const taper_program* program, int32_t dequantize, taper_program** merged) {
  return create_program(merged, [&] { return lora::merge(program_of(program).clone(), dequantize != 0); });
}

taper_status taper_lora_with_cross_entropy(const taper_program* program, int64_t ignore_index,
                                           taper_program** with_loss) {
  return create_program(with_loss,
                        [&] { return lora::with_cross_entropy(program_of(program), ignore_index); });
}
