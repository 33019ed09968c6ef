#include "base/atomic_file.h"

#include "base/check.h"

namespace taper::detail {

void AtomicFile::write(std::string_view bytes) { file_.write(bytes); }

void AtomicFile::commit(Sync sync) { file_.commit(sync == Sync::yes); }

void write_file_atomically(const std::string& path, std::string_view contents) {
  with_error_context(path, [&] {
    AtomicFile file(path);
    file.write(contents);
    file.commit();
  });
}

}  // namespace taper::detail
