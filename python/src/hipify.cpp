// Binds the translator from CUDA to HIP, for taper.hipify. Paths and source text are passed as bytes, because
// they need not be UTF-8.
#include "bindings.h"
#include "hipify/project/project.h"
#include "hipify/project/summary.h"

namespace taper::detail::hipify {
namespace {

namespace nb = nanobind;

std::string from_bytes(nb::handle object) {
  const auto bytes = nb::cast<nb::bytes>(object);
  return {bytes.c_str(), bytes.size()};
}

nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// `settings` is the dict that taper/hipify.py builds.
Options read_options(const nb::dict& settings) {
  Options options;
  for (const auto& [key, flag] : {std::pair{"hip_launch", &options.hip_launch},
                                  {"roc", &options.roc},
                                  {"extension", &options.extension},
                                  {"comments", &options.comments},
                                  {"strings", &options.strings}})
    *flag = nb::cast<bool>(settings[key]);
  for (const auto& [key, target] : nb::cast<nb::dict>(settings["custom_map"]))
    options.custom_map[from_bytes(key)] = from_bytes(target);
  return options;
}

Naming naming_of(bool is_extension) { return is_extension ? Naming::extension : Naming::pytorch; }

Job read_job(const nb::dict& settings) {
  Job job;
  job.options = read_options(settings);
  job.naming = naming_of(nb::cast<bool>(settings["is_extension"]));
  job.root = from_bytes(settings["root"]);
  job.output = from_bytes(settings["output"]);
  job.as_pytorch = true;
  job.folders = {"."};
  job.only_files = nb::cast<bool>(settings["only_files"]);
  for (const auto& [key, list] : {std::pair{"files", &job.files},
                                  {"settings_files", &job.settings_files},
                                  {"include_folders", &job.include_folders},
                                  {"includes", &job.includes},
                                  {"ignores", &job.ignores},
                                  {"extensions", &job.extensions},
                                  {"header_extensions", &job.header_extensions}}) {
    list->clear();
    for (const nb::handle item : settings[key]) list->push_back(from_bytes(item));
  }
  return job;
}

nb::list warning_list(const std::vector<Warning>& warnings) {
  nb::list list;
  for (const Warning& warning : warnings)
    list.append(nb::make_tuple(warning.line, warning.column, python::to_str(warning.kind),
                               python::to_str(warning.name), python::to_str(warning.message)));
  return list;
}

nb::tuple translate_text(const nb::bytes& source, const nb::dict& settings) {
  const Options options = read_options(settings);
  const std::string name = from_bytes(settings["file_name"]);
  const std::string_view text(source.c_str(), source.size());
  const auto done =
      python::maybe_unlocked(true, [&] { return taper::hipify::translate(text, options, name); });
  return nb::make_tuple(to_bytes(done.text), warning_list(done.warnings));
}

nb::dict translate_files(const nb::dict& settings) {
  const Job job = read_job(settings);
  const ProjectResult done = python::maybe_interruptibly(true, [&] { return translate_project(job); });
  nb::list files;
  for (const FileResult& file : done.files) {
    nb::dict entry;
    entry["source"] = to_bytes(file.source);
    entry["output"] = to_bytes(file.output);
    entry["status"] = python::to_str(to_string(file.status));
    entry["failed"] = file.status == FileResult::failed;
    entry["error"] = python::to_str(file.error);
    entry["is_new"] = file.is_new && file.error.empty();
    entry["warnings"] = warning_list(file.changes.warnings);
    entry["messages"] = python::to_str(warning_lines(file));
    files.append(entry);
  }
  nb::list folders;
  for (const std::string& folder : done.new_folders) folders.append(to_bytes(folder));
  nb::dict result;
  result["files"] = files;
  result["new_folders"] = folders;
  result["messages"] = python::to_str(backup_lines(done.backups));
  result["report"] = python::to_str(Summary(done.files).text());
  return result;
}

}  // namespace
}  // namespace taper::detail::hipify

void taper::python::bind_hipify(nb::module_& module) {
  namespace translator = detail::hipify;
  module.def("_hipify_text", translator::translate_text);
  module.def("_hipify_project", translator::translate_files);
  module.def("_hipify_path", [](nb::handle path, bool is_extension) {
    const std::string name = translator::hip_file_path(translator::with_slashes(path_of(path)),
                                                       translator::naming_of(is_extension));
    return nb::steal(PyUnicode_DecodeFSDefault(name.c_str()));
  });
}
