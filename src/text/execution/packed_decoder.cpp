// The decoder with a paged cache, which runs the new tokens of all sequences as one packed row.
#include <taper/ops.h>

#include "text/execution/decoder.h"
#include "text/execution/packed_layers.h"

namespace taper::text {
namespace {

// More tokens in one run of an encoder gain nothing, and their values leave the caches.
constexpr int64_t kSourceTokensInRun = 1024;

struct PagedSource : Source, SourcePages {};

class PackedDecoder : public Decoder {
 public:
  PackedDecoder(const Program& program, const Manifest& manifest)
      : network_(program),
        layers_(network_, Side::target, as_tensors(network_.graph().outputs), /*is_cached=*/true,
                manifest.max_length) {
    const TensorList& keys_and_values = layers_.source_values();
    if (keys_and_values.empty()) return;
    if (network_.has_input(Side::source, Network::Input::Role::ids)) {
      const std::optional<Json> length = manifest.find("max_source_length");
      text_encoder_.emplace(network_, Side::source, keys_and_values, /*is_cached=*/false,
                            length ? length->integer() : manifest.max_length);
    } else {
      const Graph& graph = network_.graph();
      feature_encoder_.emplace(
          slice_graph(graph, graph.inputs, {keys_and_values.begin(), keys_and_values.end()}),
          /*optimized=*/true, Device());
    }
  }

  std::vector<std::shared_ptr<const Source>> encode(const TensorList& inputs) override {
    const InferenceScope scope(network_.program());
    check(text_encoder_ || feature_encoder_, "this model has no encoder");
    std::vector<std::shared_ptr<const Source>> sources;
    while (sources.size() < inputs.size()) {
      const std::span rest = std::span(inputs).subspan(sources.size());
      if (text_encoder_)
        encode_some_texts(rest, sources);
      else
        sources.push_back(encode_features(rest[0]));
    }
    return sources;
  }

  Tensor step(std::span<const Feed> feeds) override {
    const InferenceScope scope(network_.program());
    std::vector<PackedSequence> packed;
    packed.reserve(feeds.size());
    try {
      std::vector<int64_t> rows;
      int64_t end = 0;
      for (const auto& [sequence, tokens, logits] : feeds) {
        check(!tokens.empty() && logits >= 0 && logits <= std::ssize(tokens),
              "internal error: a feed of {} tokens wants {} logits", tokens.size(), logits);
        const int64_t cached = sequence->size();
        prepare_pages(sequence->pages, layers_.cache_layout(), {cached, cached + std::ssize(tokens)});
        sequence->tokens.insert(sequence->tokens.end(), tokens.begin(), tokens.end());
        packed.push_back({sequence->tokens,
                          {},
                          cached,
                          &sequence->pages,
                          dynamic_cast<const PagedSource*>(sequence->source.get())});
        end += std::ssize(tokens);
        for (int64_t row = end - logits; row < end; ++row) rows.push_back(row);
      }
      const TensorList logits = feeds.empty() ? TensorList() : layers_.run(packed, rows);
      if (logits.empty()) return empty({0, 0});
      return logits[0].reshape({std::ssize(rows), -1}).to(DType::float32).contiguous();
    } catch (...) {
      for (size_t i = 0; i < packed.size(); ++i) truncate(*feeds[i].sequence, packed[i].cached);
      throw;
    }
  }

  void truncate(Sequence& sequence, int64_t size) const override {
    sequence.tokens.resize(size);
    sequence.pages.resize(ceil_div(size, kPageTokens));
  }

  int64_t bytes_of(const Sequence& sequence) const override {
    const auto* source = dynamic_cast<const PagedSource*>(sequence.source.get());
    return std::ssize(sequence.pages) * layers_.cache_layout().page_bytes() +
           (source ? std::ssize(source->pages) * layers_.source_layout().page_bytes() : 0);
  }

  bool is_current() const override { return network_.is_current(); }

 private:
  // Copies some rows of each cross-attention layer's keys and values into pages.
  std::shared_ptr<const Source> to_pages(const TensorList& keys_and_values, ItemRange rows) const {
    auto source = std::make_shared<PagedSource>();
    source->length = rows.size();
    prepare_pages(source->pages, layers_.source_layout(), {0, rows.size()});
    const std::vector<CacheLayer>& layers = layers_.source_layout().layers();
    for (size_t i = 0; i < layers.size(); ++i) {
      const CacheLayer& layer = layers[i];
      const Tensor keys = with_dense_features(keys_and_values[2 * i]);
      const Tensor values = with_dense_features(keys_and_values[2 * i + 1]);
      const auto has_sizes = [&](const Tensor& t, int64_t features) {
        return t.dtype() == DType::float32 && t.size(-3) == layer.heads && t.size(-2) >= rows.end &&
               t.size(-1) == features;
      };
      check(rows.size() > 0 && has_sizes(keys, layer.key_features) && has_sizes(values, layer.value_features),
            "the encoder's result does not have the sizes that the example gave");
      const KeysAndValues from{heads_in(keys), heads_in(values), -rows.begin};
      const int64_t cost = rows.size() * (layer.key_features + layer.value_features) / 2;
      Context().parallel_for(layer.heads, cost, [&](int64_t begin, int64_t end) {
        for (int64_t head = begin; head < end; ++head)
          write_pages(source->pages, layer, head, {0, rows.size()}, from);
      });
    }
    return source;
  }

  // Encodes at least the first input.
  void encode_some_texts(std::span<const Tensor> inputs,
                         std::vector<std::shared_ptr<const Source>>& sources) const {
    std::deque<std::vector<Token>> texts;
    std::vector<PackedSequence> packed;
    int64_t tokens = 0;
    for (const Tensor& input : inputs) {
      check(input.dim() == 1 && input.numel() > 0,
            "the encoder takes at least one token, not a tensor of shape {}", input.shape());
      tokens += input.numel();
      if (!packed.empty() && tokens > kSourceTokensInRun) break;
      const Tensor ids = input.to(DType::int32).contiguous();
      packed.push_back({texts.emplace_back(pointer<Token>(ids), pointer<Token>(ids) + ids.numel())});
    }
    const TensorList keys_and_values = text_encoder_->run(packed);
    int64_t row = 0;
    for (const std::vector<Token>& text : texts) {
      sources.push_back(to_pages(keys_and_values, {row, row + std::ssize(text)}));
      row += std::ssize(text);
    }
  }

  std::shared_ptr<const Source> encode_features(const Tensor& features) const {
    Values inputs = network_.placeholders(Side::target, 1);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (network_.inputs()[i].role != Network::Input::Role::features) continue;
      const Tensor batch = features.unsqueeze(0).to(inputs[i].get<Tensor>().dtype());
      check(batch.shape() == inputs[i].get<Tensor>().shape(),
            "the encoder takes features of shape {}, not {}", inputs[i].get<Tensor>().shape(), batch.shape());
      inputs[i] = batch;
    }
    const TensorList keys_and_values = as_tensors(feature_encoder_->run(inputs));
    return to_pages(keys_and_values, {0, keys_and_values[0].size(-2)});
  }

  Network network_;
  PackedLayers layers_;
  std::optional<PackedLayers> text_encoder_;
  std::optional<Runner> feature_encoder_;
};

}  // namespace

std::shared_ptr<Decoder> make_packed_decoder(const Program& program, const Manifest& manifest) {
  const InferenceScope scope(program);
  return std::make_shared<PackedDecoder>(program, manifest);
}

}  // namespace taper::text
