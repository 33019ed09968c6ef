#include "hipify/project/outputs.h"

#include <filesystem>

#include "base/cancel.h"
#include "base/file.h"
#include "hipify/project/files.h"
#include "hipify/project/paths.h"

namespace taper::detail::hipify {
namespace {

namespace fs = std::filesystem;
using platform::FileStatus;

constexpr const char* kStampAttribute = "user.taper.hipify";

std::string stamp_of(Author author, std::string_view text) {
  return format("{} {} {}", author == Author::tree_copy ? "copy" : "translation", text.size(),
                std::hash<std::string_view>()(text));
}

// If the stamp cannot be set, the file merely gets a backup later that it does not need.
void stamp(const std::string& path, Author author, std::string_view text) {
  platform::set_file_attribute(path, kStampAttribute, stamp_of(author, text));
}

// The bytes are empty if the file is empty or is not there.
Bytes contents_of(const std::string& path) {
  const std::optional<FileStatus> status = platform::file_status(path);
  return status && status->size > 0 ? read_file(path) : Bytes();
}

void copy_permissions(const std::string& from, const std::string& to) {
  std::error_code error;
  const fs::perms permissions = fs::status(from, error).permissions() & fs::perms::all;
  if (!error) fs::permissions(to, permissions, error);
  check(!error, "cannot copy the file's permissions: {}", error.message());
}

void copy_modification_time(const std::string& from, const std::string& to) {
  std::error_code error;
  const fs::file_time_type time = fs::last_write_time(from, error);
  if (!error) fs::last_write_time(to, time, error);
  check(!error, "cannot copy the file's time: {}", error.message());
}

// Copies the file to the first free name of .prehip, .prehip.1, .prehip.2 and so on, and returns that name.
// No backup is ever replaced, but one with the same contents is used again. An empty file needs no backup.
std::string back_up(const std::string& path) {
  const Bytes contents = contents_of(path);
  if (contents.size == 0) return "";
  for (int number = 0;; ++number) {
    std::string name = number == 0 ? path + ".prehip" : format("{}.prehip.{}", path, number);
    std::error_code ignored;
    const fs::file_status taken = fs::symlink_status(name, ignored);
    if (fs::is_regular_file(taken) && has_contents(name, contents.text())) return name;
    if (fs::exists(taken)) continue;
    write_file_atomically(name, contents.text());
    with_error_context(name, [&] { copy_permissions(path, name); });
    return name;
  }
}

std::string replace_file(const std::string& path, std::string_view text, Author author, bool makes_backup) {
  AtomicFile file(path);
  file.write(text);
  // The backup is made as late as possible, so that a file that cannot be written gets none.
  std::string backup = makes_backup ? back_up(path) : "";
  // If the old file was the translator's own, a loss of power loses nothing that cannot be made again.
  file.commit(makes_backup ? AtomicFile::Sync::yes : AtomicFile::Sync::no);
  stamp(path, author, text);
  return backup;
}

// Returns the path of the old copy's backup, or an empty string if it needed none.
std::string update_copy(const std::string& source, const FileStatus& status, const std::string& copy) {
  const std::optional<FileStatus> old = platform::file_status(copy);
  if (old && old->modified_nanoseconds == status.modified_nanoseconds && old->size == status.size) return "";
  const Author author = author_of(copy);
  // A copy that has been translated in place stays until its source changes.
  if (old && author == Author::translation && old->modified_nanoseconds > status.modified_nanoseconds)
    return "";
  const Bytes contents = with_error_context(source, [&] { return contents_of(source); });
  const bool makes_backup = author == Author::user && !has_contents(copy, contents.text());
  if (old && !makes_backup) {
    // The old copy has its source's permissions, so it may be read-only.
    std::error_code ignored;
    fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add, ignored);
  }
  std::string backup = replace_file(copy, contents.text(), Author::tree_copy, makes_backup);
  copy_permissions(source, copy);
  copy_modification_time(source, copy);
  return backup;
}

// A link that leads nowhere is copied as a link, so that it is an error only if it is to be translated.
void copy_broken_link(const std::string& source, const std::string& copy) {
  std::error_code error;
  fs::create_symlink(source, copy, error);
  check(!error || error == std::errc::file_exists, "cannot make the link: {}", error.message());
}

}  // namespace

Author author_of(const std::string& path) {
  const std::string stored = platform::get_file_attribute(path, kStampAttribute);
  if (stored.empty() || !is_file(path)) return Author::user;
  const Author author = stored.starts_with("copy") ? Author::tree_copy : Author::translation;
  return stored == stamp_of(author, contents_of(path).text()) ? author : Author::user;
}

void adopt_output(const std::string& path, std::string_view text) { stamp(path, Author::translation, text); }

std::string write_output(const std::string& path, std::string_view text) {
  const bool makes_backup = author_of(path) != Author::translation && !has_contents(path, text);
  return replace_file(path, text, Author::translation, makes_backup);
}

std::string replace_source(const std::string& path, std::string_view text, bool makes_backup) {
  return replace_file(path, text, Author::translation, makes_backup);
}

std::vector<Backup> copy_tree(const std::string& from, const std::string& to) {
  std::vector<Backup> backups;
  std::vector<std::string> created;
  make_folder(to, created);
  const std::optional<FileId> destination = file_id(to);
  const auto enters = [&](const std::string& folder) {
    return !folder.ends_with("/.git") && !folder.ends_with("/CMakeFiles") && file_id(folder) != destination;
  };
  for (const std::string& source : files_below(from, enters)) {
    stop_if_cancelled();
    const std::string copy = absolute_path(relative_path(source, from), to);
    const std::optional<FileStatus> status = platform::file_status(source);
    if (status && status->type != FileStatus::Type::regular) continue;
    with_error_context(copy, [&] {
      check(is_inside(to, from) || !is_inside(copy, from),
            "the copy of {} would lie in the project itself. Choose another output folder", source);
      make_folder(parent_path(copy), created);
      if (!status) return copy_broken_link(source, copy);
      std::string backup = update_copy(source, *status, copy);
      if (!backup.empty()) backups.push_back({copy, std::move(backup)});
    });
  }
  return backups;
}

}  // namespace taper::detail::hipify
