// Reading and writing the files of torch.save: a pickle of containers, and the storages of the tensors in it.
// The pickle is read as data. A global is only compared with a fixed list of names, and nothing that a file
// names is ever imported or called.
#pragma once

#include <taper/io.h>

#include "core/value.h"
#include "formats/containers/zip.h"

namespace taper::detail {

// The format before PyTorch 1.6 is not a zip archive. It starts with the pickle of a magic number.
inline bool is_legacy_torch_file(const Bytes& bytes) {
  return bytes.text().starts_with('\x80') &&
         bytes.text().substr(0, 20).find("\x8a\x0a\x6c\xfc") != std::string_view::npos;
}

// A saved object: a tensor, number, string, dtype or None, or a container of such objects.
struct Stored {
  enum class Kind : uint8_t {
    plain,
    list,
    tuple,
    dict,
    set,
    bytes,         // `value` is a string that holds the bytes.
    long_integer,  // `value` is a string of its bytes, least significant first. At most 255 are written.
    arguments,     // An argparse.Namespace. `items` are those of the dict of its attributes.
    // The kinds below can be read but not written.
    array,   // A NumPy array. `value` is a tensor.
    unread,  // An object without tensors, such as a script's path. `value` names its class.
  };

  Kind kind = Kind::plain;
  Value value = {};
  std::vector<Stored> items = {};  // A dict has its keys and values in turn.
};

struct TorchFile {
  Stored root;
  // Each object that is not a container, in order, named by its keys and indices joined by dots.
  std::vector<std::pair<std::string, Value>> leaves;
};

// A callback that is told which entry of the archive each storage came from.
using NoteEntry = std::function<void(const Storage*, const std::string&)>;
// An argparse.Namespace is left unread, unless `reads_arguments` is set or the file is a checkpoint of
// Taper's.
TorchFile read_torch_file(const Bytes& bytes, const NoteEntry& note = {}, bool reads_arguments = false);
TorchFile read_torch_archive(ZipReader& zip, const NoteEntry& note = {}, bool reads_arguments = false);

void write_torch_file(const TensorDict& tensors, ByteSink& file);
void write_torch_file(const Stored& root, ByteSink& file);

// A checkpoint is a torch.save file with one more entry, kCheckpointMark, which holds the version of Taper's
// layout of the saved object.
void write_checkpoint(const Stored& root, ByteSink& file);
bool is_checkpoint(const Bytes& bytes);
inline constexpr const char* kCheckpointMark = ".taper_checkpoint";
inline constexpr std::string_view kCheckpointVersion = "1";

}  // namespace taper::detail
