// /v1/embeddings and /v1/rerank.
#include <cmath>

#include "formats/containers/json_writer.h"
#include "text/server/parameters.h"
#include "text/server/result_formats.h"
#include "text/server/routes.h"

namespace taper::text::server {
namespace {

std::vector<std::string> read_texts(const Json& value, int64_t max_count, std::string (*read)(const Json&)) {
  const std::vector<Json> items = value.is_list() ? value.items() : std::vector{value};
  check(!items.empty(), "'{}' must not be an empty list", value.name());
  std::vector<std::string> texts;
  for (const Json& item : items) {
    check(std::ssize(texts) < max_count, "'{}' may have at most {} texts, not {}", value.name(), max_count,
          items.size());
    texts.push_back(read(item));
  }
  return texts;
}

std::string read_input(const Json& value) {
  check(!value.is_integer() && !value.is_list(),
        "'input' must be text, and not token ids, which are usually those of another tokenizer. With "
        "LangChain, set check_embedding_ctx_length=False");
  return text_of(value);
}

std::string read_document(const Json& value) { return text_of(value.is_object() ? value["text"] : value); }

std::string to_base64(std::string_view bytes) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t start = 0; start < bytes.size(); start += 3) {
    const std::string_view group = bytes.substr(start, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i)
      bits |= uint32_t{static_cast<uint8_t>(group[i])} << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

JsonObject encoder_usage(const std::vector<Usage>& usage) {
  Usage total;
  for (const Usage& one : usage) {
    total.tokens += one.tokens;
    total.truncated += one.truncated;
  }
  return JsonObject()
      .add("prompt_tokens", total.tokens)
      .add("total_tokens", total.tokens)
      .add("truncated_tokens", total.truncated);
}

// The start of one text's result.
JsonObject result_entry(size_t index, const Usage& usage) {
  JsonObject entry;
  entry.add("index", index);
  if (usage.truncated > 0) entry.add("truncated_tokens", usage.truncated);
  return entry;
}

}  // namespace

void answer_embeddings(Service& service, Connection& connection) {
  JsonParameters parameters(connection.request().body);
  const ServedModel& served = service.models.choose(parameters.text("model"), {Task::embedding});
  Batcher::Request request;
  request.texts = parameters.require(
      "input", [&](const Json& value) { return read_texts(value, service.options.max_inputs, read_input); });
  request.prompt_name = parameters.text("prompt_name");
  const std::string encoding = parameters.text("encoding_format").value_or("float");
  if (encoding != "float" && encoding != "base64")
    throw ApiError(400, "'encoding_format' must be float or base64, not " + excerpt(encoding), "",
                   "encoding_format");
  const std::optional<int64_t> dimensions = parameters.integer("dimensions", 1);
  parameters.ignore({"user"});
  parameters.refuse_the_rest();

  const Batcher::Result result = blaming("", [&] { return served.batcher->run(std::move(request)); });
  const size_t width = result.values.size() / result.usage.size();
  if (dimensions && *dimensions != static_cast<int64_t>(width))
    refuse_unsupported("dimensions", format("The model's vectors have {}", width));
  std::vector<std::string> data;
  for (size_t i = 0; i < result.usage.size(); ++i) {
    const std::span row(result.values.data() + i * width, width);
    const std::string_view bytes(reinterpret_cast<const char*>(row.data()), row.size_bytes());
    data.push_back(
        result_entry(i, result.usage[i])
            .add("object", "embedding")
            .encoded("embedding", encoding == "float" ? json_floats(row) : json_string(to_base64(bytes)))
            .text());
  }
  JsonObject answer;
  answer.add("object", "list").add("model", served.id).encoded("data", json_list(data));
  connection.respond(200, kJsonType, answer.add("usage", encoder_usage(result.usage)).text());
}

void answer_rerank(Service& service, Connection& connection) {
  JsonParameters parameters(connection.request().body);
  const ServedModel& served = service.models.choose(parameters.text("model"), {Task::reranking});
  Batcher::Request request;
  request.query = parameters.require("query", text_of);
  // The query is read once for each document, so its length would multiply the work of a large request.
  constexpr size_t kMaxQueryBytes = 64 << 10;
  if (request.query.size() > kMaxQueryBytes)
    throw ApiError(400, format("'query' is longer than {} bytes", kMaxQueryBytes), "", "query");
  request.texts = parameters.require("documents", [&](const Json& value) {
    return read_texts(value, service.options.max_inputs, read_document);
  });
  const int64_t top_n = parameters.integer("top_n", 1).value_or(INT64_MAX);
  const bool returns_documents = parameters.flag("return_documents");
  parameters.ignore({"user"});
  parameters.refuse_the_rest();

  const Batcher::Result result = blaming("", [&] { return served.batcher->run(request); });
  std::vector<std::string> results;
  for (const size_t i : best_first(result.values, top_n)) {
    JsonObject entry = result_entry(i, result.usage[i]);
    entry.add("relevance_score", 1 / (1 + std::exp(-double{result.values[i]})))
        .encoded("logit", json_float(result.values[i]));
    if (returns_documents) entry.add("document", JsonObject().add("text", request.texts[i]));
    results.push_back(entry.text());
  }
  JsonObject answer;
  answer.add("id", new_response_id("rerank-")).add("model", served.id).encoded("results", json_list(results));
  connection.respond(200, kJsonType, answer.add("usage", encoder_usage(result.usage)).text());
}

}  // namespace taper::text::server
