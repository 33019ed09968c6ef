#include "text/execution/encoder.h"

#include <taper/ops.h>

#include <algorithm>
#include <ranges>

#include "graph/node_builder.h"
#include "text/execution/packed_layers.h"

namespace taper::text {
namespace {

// Each thread's share of the tokens in one run. Fewer would read the weights too often, and with more, the
// values between the layers would leave the caches.
constexpr int64_t kTokensOfThread = 384;

// Calls the program on one text at a time.
class WholeEncoder : public Encoder {
 public:
  explicit WholeEncoder(Program program) : program_(std::move(program)) {}

  void run(std::span<const Encoding> texts, bool /*first_token_only*/, TakeResult take) const override {
    const bool has_types = std::ranges::count(program_.input_names(), "token_type_ids") > 0;
    for (size_t i = 0; i < texts.size(); ++i) {
      TensorDict inputs{{"input_ids", tensor(texts[i].ids).unsqueeze(0)}};
      if (has_types && !texts[i].type_ids.empty())
        inputs["token_type_ids"] = tensor(texts[i].type_ids).unsqueeze(0);
      take(i, run_in_eval_mode(program_, inputs).at(0).select(0, 0).to(Device()).to(DType::float32));
    }
  }

 private:
  Program program_;
};

// The end of a network, from where it first takes a text's tokens together, as a classifier does.
struct Head {
  TensorList inputs;  // The values that it reads from the layers, with a row for each token.
  bool reads_first_token_only = true;
};

Head find_head(const Network& network) {
  const Graph& graph = network.graph();
  const auto last_attention = std::ranges::find_if(
      graph.nodes | std::views::reverse, [](const Node& node) { return calls<nodes::attention>(node); });
  const auto has_rows = [&](const Values& values) {
    bool found = false;
    for (const Value& value : values)
      for_tensors(value, [&](const Tensor& t) {
        found = found || (network.reads_content(t) && network.grows_with_tokens(t, Side::target));
      });
    return found;
  };
  Head head;
  std::vector<bool> is_in_head(graph.symbol_count());
  const auto read = [&](const Tensor& t, const Node* reader) {
    if (!network.reads_content(t) || is_in_head[symbol_of(t)]) return;
    const std::optional<int64_t> axis = network.row_axis(t, Side::target);
    require_for_packing(axis.has_value(), reader, "its head reads a value that has no row for each token");
    const std::optional<nodes::select_int> select = match<nodes::select_int>(reader);
    const bool is_first = select && are_constant(select->dim, select->index) &&
                          wrap_dim(select->dim.value(), t.dim()) == *axis && select->index.value() == 0;
    head.reads_first_token_only = head.reads_first_token_only && is_first;
    // The head gets the network's own inputs anyway.
    const auto is_known = [&](const Tensor& other) { return symbol_of(other) == symbol_of(t); };
    if (network.producer(t) && std::ranges::none_of(head.inputs, is_known)) head.inputs.push_back(t);
  };
  for (const Node& node : std::ranges::subrange(last_attention.base(), graph.nodes.end())) {
    bool is_head = has_rows(node.inputs) && !has_rows(node.outputs) && node.op &&
                   node.op->returns != Returns::scalar && node.op->returns != Returns::nothing;
    for_symbols(node.inputs, [&](Symbol symbol) { is_head = is_head || is_in_head[symbol]; });
    if (!is_head) continue;
    for (const Value& input : node.inputs) for_tensors(input, [&](const Tensor& t) { read(t, &node); });
    for_symbols(node.outputs, [&](Symbol symbol) { is_in_head[symbol] = true; });
  }
  const auto& result = graph.outputs[0].get<Tensor>();
  if (!is_in_head[symbol_of(result)]) return {{result}, false};
  return head;
}

class PackedEncoder : public Encoder {
 public:
  PackedEncoder(const Program& program, const Manifest& manifest)
      : network_(program),
        head_(find_head(network_)),
        layers_(network_, Side::target, head_.inputs, /*is_cached=*/false, manifest.max_length) {
    const Graph& graph = network_.graph();
    if (symbol_of(head_.inputs[0]) == symbol_of(graph.outputs[0])) return;
    Values inputs = graph.inputs;
    inputs.insert(inputs.end(), head_.inputs.begin(), head_.inputs.end());
    head_graph_.emplace(slice_graph(graph, inputs, graph.outputs));
  }

  void run(std::span<const Encoding> texts, bool first_token_only, TakeResult take) const override {
    const InferenceScope scope(network_.program());
    const bool is_first_only = head_graph_ ? head_.reads_first_token_only : first_token_only;
    int64_t tokens_left = 0;
    for (const Encoding& text : texts) tokens_left += std::ssize(text.ids);
    const int64_t most_tokens = kTokensOfThread * Context().threads();
    for (size_t next = 0; next < texts.size();) {
      // The runs are of even sizes, so that the last one is not a few tokens.
      const int64_t wanted = tokens_left / ceil_div(tokens_left, most_tokens);
      const size_t first = next;
      std::vector<PackedSequence> packed;
      std::vector<int64_t> first_rows;
      int64_t rows = 0;
      for (; next < texts.size() && rows < wanted; ++next) {
        packed.push_back({texts[next].ids, texts[next].type_ids});
        first_rows.push_back(rows);
        rows += std::ssize(texts[next].ids);
      }
      tokens_left -= rows;
      const TensorList results = is_first_only ? layers_.run(packed, first_rows) : layers_.run(packed);
      for (int64_t i = 0; i < std::ssize(packed); ++i) {
        const ItemRange own = is_first_only
                                  ? ItemRange{i, i + 1}
                                  : ItemRange{first_rows[i], first_rows[i] + std::ssize(packed[i].tokens)};
        take(first + i, finish(results, own, packed[i]).select(0, 0).to(DType::float32));
      }
    }
  }

  bool is_current() const override { return network_.is_current(); }

 private:
  // Returns the network's result for one text.
  Tensor finish(const TensorList& results, ItemRange rows, const PackedSequence& text) const {
    Values inputs = head_graph_ ? inputs_for(network_, Side::target, text) : Values();
    for (size_t i = 0; i < results.size(); ++i)
      inputs.emplace_back(
          results[i].narrow(*network_.row_axis(head_.inputs[i], Side::target), rows.begin, rows.size()));
    return (head_graph_ ? head_graph_->run(inputs) : inputs)[0].get<Tensor>();
  }

  Network network_;
  Head head_;
  PackedLayers layers_;
  std::optional<Interpreter> head_graph_;
};

}  // namespace

std::shared_ptr<const Encoder> make_encoder(const Program& program, const Manifest& manifest) {
  if (manifest.execution != Execution::packed || !Network::is_available(program))
    return std::make_shared<WholeEncoder>(program);
  const InferenceScope scope(program);
  return std::make_shared<PackedEncoder>(program, manifest);
}

}  // namespace taper::text
