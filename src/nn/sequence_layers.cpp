// Recurrent layers, multi-head attention and transformers.
#include <taper/ops.h>

#include "nn/functional.h"
#include "nn/module.h"

namespace taper::detail {
namespace {

namespace init = nn::init;

bool is_lstm(const ModuleState& m) { return m.kind->name.starts_with("LSTM"); }

// Such as "aten::rnn_tanh".
std::string cell_name(const ModuleState& m) {
  if (!m.kind->name.starts_with("RNN")) return is_lstm(m) ? "aten::lstm" : "aten::gru";
  const std::string& nonlinearity = m.settings["nonlinearity"].get<std::string>();
  check(nonlinearity == "tanh" || nonlinearity == "relu",
        "the nonlinearity must be 'tanh' or 'relu', not '{}'", nonlinearity);
  return "aten::rnn_" + nonlinearity;
}

int64_t directions_of(const Settings& s) {
  return s.find("bidirectional") && s.flag("bidirectional") ? 2 : 1;
}
int64_t projection_of(const Settings& s) { return s.find("proj_size") ? s.number("proj_size") : 0; }
int64_t output_size(const Settings& s) {
  return projection_of(s) > 0 ? projection_of(s) : s.number("hidden_size");
}

void build_recurrent(ModuleState& m) {
  const Settings& s = m.settings;
  cell_name(m);
  const bool is_cell = !s.find("num_layers");
  const int64_t hidden = s.number("hidden_size");
  const int64_t layers = is_cell ? 1 : s.number("num_layers");
  check(hidden > 0 && layers > 0 && projection_of(s) < hidden,
        "hidden_size and num_layers must be positive, and proj_size less than hidden_size");
  const int64_t gates = hidden * (is_lstm(m) ? 4 : m.kind->name.starts_with("GRU") ? 3 : 1);
  for (int64_t i = 0; i < layers * directions_of(s); ++i) {
    const int64_t layer = i / directions_of(s);
    const std::string suffix =
        is_cell ? "" : format("_l{}{}", layer, i % directions_of(s) == 1 ? "_reverse" : "");
    m.add_parameter("weight_ih" + suffix,
                    {gates, layer == 0 ? s.number("input_size") : output_size(s) * directions_of(s)});
    m.add_parameter("weight_hh" + suffix, {gates, output_size(s)});
    for (const char* bias : {"bias_ih", "bias_hh"}) {
      if (is_cell || s.flag("bias")) m.add_parameter(bias + suffix, {gates}, s.flag("bias"));
    }
    if (projection_of(s) > 0) m.add_parameter("weight_hr" + suffix, {projection_of(s), hidden});
  }
}

void reset_recurrent(ModuleState& m) {
  TensorList tensors;
  for (const ModuleState::Slot& slot : m.slots) tensors.push_back(slot.tensor);
  reset_uniformly(tensors, m.settings.number("hidden_size"));
}

Values recur(ModuleState& m, const Settings& inputs) {
  const Settings& s = m.settings;
  const bool is_cell = !s.find("num_layers");
  Tensor x = inputs.tensor("input");
  const int64_t rank = is_cell ? 2 : 3;
  check(x.dim() == rank || x.dim() == rank - 1, "{} cannot take an input of shape {}", m.kind->name,
        x.shape());
  const bool is_batched = x.dim() == rank;
  const int64_t batch_dim = is_cell || s.flag("batch_first") ? 0 : 1;
  if (!is_batched) x = x.unsqueeze(batch_dim);
  const Value& given = inputs["hx"];
  TensorList state = given.is_none() ? TensorList()
                     : is_lstm(m)    ? given.get<TensorList>()
                                     : TensorList{given.get<Tensor>()};
  for (Tensor& t : state) t = is_batched ? t : t.unsqueeze(-2);
  for (int i = 0; given.is_none() && i < (is_lstm(m) ? 2 : 1); ++i) {
    const Shape shape{x.size(batch_dim), i == 0 ? output_size(s) : s.number("hidden_size")};
    state.push_back(x.new_zeros(is_cell ? shape : Shape{s.number("num_layers") * directions_of(s)} + shape));
  }
  Values arguments{x, is_lstm(m) ? Value(state) : Value(state[0])};
  TensorList weights;
  for (const ModuleState::Slot& slot : m.slots) {
    if (slot.name.starts_with("weight_") || slot.name.starts_with("bias_")) weights.push_back(slot.tensor);
  }
  if (is_cell)
    arguments.insert(arguments.end(), weights.begin(), weights.end());
  else
    arguments.insert(arguments.end(), {weights, s.flag("bias")});
  Values results = m.run_operator(cell_name(m) + (is_cell ? "_cell" : ".input"), arguments);
  for (size_t i = 0; !is_batched && i < results.size(); ++i)
    results[i] = results[i].get<Tensor>().squeeze(i == 0 ? batch_dim : -2);
  if (is_cell || !is_lstm(m)) return results;
  return {results[0], TensorList{results[1].get<Tensor>(), results[2].get<Tensor>()}};
}

void build_attention(ModuleState& m) {
  Settings& s = m.settings;
  const int64_t width = s.number("embed_dim");
  const int64_t heads = s.number("num_heads");
  check(heads > 0 && width % heads == 0, "a width of {} cannot be shared among {} heads", width, heads);
  for (const char* name : {"kdim", "vdim"}) s.set(name, s[name].is_none() ? width : s.number(name));
  s.set("head_dim", width / heads);
  const bool is_joined = s.number("kdim") == width && s.number("vdim") == width;
  m.add_parameter("in_proj_weight", {3 * width, width}, is_joined);
  m.add_parameter("q_proj_weight", {width, width}, !is_joined);
  m.add_parameter("k_proj_weight", {width, s.number("kdim")}, !is_joined);
  m.add_parameter("v_proj_weight", {width, s.number("vdim")}, !is_joined);
  m.add_parameter("in_proj_bias", {3 * width}, s.flag("bias"));
  for (const char* name : {"bias_k", "bias_v"}) m.add_parameter(name, {1, 1, width}, s.flag("add_bias_kv"));
  m.add_layer("out_proj", "Linear", {{"", width}, {"", width}, {"", s["bias"]}});
}

TensorList projection_weights(ModuleState& m) {
  if (const Tensor joined = m.tensor("in_proj_weight"); joined.defined()) return {joined};
  return {m.tensor("q_proj_weight"), m.tensor("k_proj_weight"), m.tensor("v_proj_weight")};
}

void reset_attention_layer(ModuleState& m) {
  reset_attention(projection_weights(m), {m.tensor("in_proj_bias"), m.child("out_proj").tensor("bias")},
                  {m.tensor("bias_k"), m.tensor("bias_v")});
}

Values attend(ModuleState& m, const Settings& inputs) {
  const Settings& s = m.settings;
  MultiheadCall call;
  call.inputs = {inputs.tensor("query"), inputs.tensor("key"), inputs.tensor("value")};
  call.weights = projection_weights(m);
  call.bias = m.tensor("in_proj_bias");
  call.appended = {m.tensor("bias_k"), m.tensor("bias_v")};
  call.attn_mask = inputs.tensor("attn_mask");
  call.key_padding_mask = inputs.tensor("key_padding_mask");
  call.heads = s.number("num_heads");
  call.dropout = m.training ? s["dropout"].as<double>() : 0;
  call.batch_first = s.flag("batch_first");
  call.add_zero_attn = s.flag("add_zero_attn");
  call.need_weights = inputs.flag("need_weights");
  call.average_weights = inputs.flag("average_attn_weights");
  call.is_causal = inputs.flag("is_causal");
  const auto [mixed, weights] = multihead_attention(call);
  return {m.call_child("out_proj", {mixed}), weights};
}

void build_transformer_layer(ModuleState& m) {
  Settings& s = m.settings;
  const int blocks = m.kind->name == "TransformerDecoderLayer" ? 3 : 2;
  const Value& activation = s["activation"];
  check(activation.get<std::string>() == "relu" || activation.get<std::string>() == "gelu",
        "the activation must be 'relu' or 'gelu', not {}", activation);
  const Argument width{"", s["d_model"]};
  const Argument inner{"", s["dim_feedforward"]};
  const Argument bias{"bias", s["bias"]};
  const Argument rate{"", s["dropout"]};
  for (int i = 1; i < blocks; ++i)
    m.add_layer(i == 1 ? "self_attn" : "multihead_attn", "MultiheadAttention",
                {width, {"", s["nhead"]}, rate, bias, {"batch_first", s["batch_first"]}});
  m.add_layer("linear1", "Linear", {width, inner, bias});
  m.add_layer("dropout", "Dropout", {rate});
  m.add_layer("linear2", "Linear", {inner, width, bias});
  for (int i = 1; i <= blocks; ++i)
    m.add_layer(format("norm{}", i), "LayerNorm", {width, {"", s["layer_norm_eps"]}, bias});
  for (int i = 1; i <= blocks; ++i) m.add_layer(format("dropout{}", i), "Dropout", {rate});
}

// One block of a transformer layer, with its dropout, its norm and the residual connection.
Tensor residual(ModuleState& m, int block, const Tensor& x, FunctionRef<Tensor(const Tensor&)> body) {
  const auto norm = [&](const Tensor& t) { return m.call_child(format("norm{}", block), {t}); };
  const bool is_first = m.settings.flag("norm_first");
  const Tensor total = x + m.call_child(format("dropout{}", block), {body(is_first ? norm(x) : x)});
  return is_first ? total : norm(total);
}

// `masks` has the mask, the padding mask and whether the first is causal. With no memory it is
// self-attention.
Tensor attention_block(ModuleState& m, const Tensor& x, const Tensor& memory, const Values& masks) {
  return residual(m, memory.defined() ? 2 : 1, x, [&](const Tensor& query) {
    const Tensor& key = memory.defined() ? memory : query;
    return m.call_child(
        memory.defined() ? "multihead_attn" : "self_attn",
        {query, key, key, masks[1], false, masks[0], true, !masks[2].is_none() && masks[2].as<bool>()});
  });
}

Values feed_forward(ModuleState& m, int block, const Tensor& x) {
  return {residual(m, block, x, [&](const Tensor& input) {
    const Tensor wide = m.call_child("linear1", {input});
    const Tensor active = m.find_child("activation") ? m.call_child("activation", {wide})
                          : m.settings["activation"].get<std::string>() == "gelu" ? gelu(wide)
                                                                                  : relu(wide);
    return m.call_child("linear2", {m.call_child("dropout", {active})});
  })};
}

Values encode(ModuleState& m, const Settings& in) {
  return feed_forward(m, 2,
                      attention_block(m, in.tensor("src"), {},
                                      {in["src_mask"], in["src_key_padding_mask"], in["is_causal"]}));
}

Values decode(ModuleState& m, const Settings& in) {
  const Tensor x = attention_block(m, in.tensor("tgt"), {},
                                   {in["tgt_mask"], in["tgt_key_padding_mask"], in["tgt_is_causal"]});
  return feed_forward(
      m, 3,
      attention_block(m, x, in["memory"].get<Tensor>(),
                      {in["memory_mask"], in["memory_key_padding_mask"], in["memory_is_causal"]}));
}

Values run_stack(ModuleState& m, const Settings& inputs) {
  Values arguments;
  for (const auto& [name, value] : inputs.items)
    arguments.push_back(name.ends_with("is_causal") && value.is_none() ? Value(false) : value);
  for (const auto& [name, layer] : m.child("layers").children)
    arguments[0] = layer.state_().call(arguments).at(0);
  return {m.find_child("norm") ? m.call_child("norm", {arguments[0]}) : arguments[0]};
}

void build_transformer(ModuleState& m) {
  const Settings& s = m.settings;
  std::vector<Argument> shared;
  for (const auto& [name, value] : s.items) {
    if (!name.starts_with("num_") && name != "dtype") shared.push_back({name, value});
  }
  for (const auto& [name, kind] :
       {std::pair("encoder", "TransformerEncoder"), {"decoder", "TransformerDecoder"}}) {
    const int64_t count = s.number(format("num_{}_layers", name));
    m.add_layer(name, kind, {{"", count}});
    ModuleState& stack = m.child(name);
    const Scoped<Settings> with_dtype(stack.settings, s);
    stack.add_layer("layers", "Sequential", {});
    const Scoped<Settings> here_too(stack.child("layers").settings, s);
    for (int64_t i = 0; i < count; ++i)
      stack.child("layers").add_layer(std::to_string(i), format("{}Layer", kind), shared);
    stack.add_layer("norm", "LayerNorm",
                    {{"", s["d_model"]}, {"", s["layer_norm_eps"]}, {"bias", s["bias"]}});
  }
}

void reset_transformer(ModuleState& m) {
  for (const auto& [name, child] : m.children) {
    for (const Tensor& t : child.parameters()) {
      if (t.dim() > 1) init::xavier_uniform_(t);
    }
  }
}

Values transform(ModuleState& m, const Settings& in) {
  const Tensor memory =
      m.call_child("encoder", {in["src"], in["src_mask"], in["src_key_padding_mask"], in["src_is_causal"]});
  return m.child("decoder").call({in["tgt"], memory, in["tgt_mask"], in["memory_mask"],
                                  in["tgt_key_padding_mask"], in["memory_key_padding_mask"],
                                  in["tgt_is_causal"], in["memory_is_causal"]});
}

constexpr std::string_view kSteps = "input hx=None";
constexpr std::string_view kTransformerLayer =
    "d_model nhead dim_feedforward=2048 dropout=0.1 activation=relu layer_norm_eps=1e-5 batch_first=False "
    "norm_first=False bias=True";
constexpr std::string_view kDecoding =
    "tgt memory tgt_mask=None memory_mask=None tgt_key_padding_mask=None memory_key_padding_mask=None "
    "tgt_is_causal=False memory_is_causal=False";

// clang-format off
constexpr LayerKind kSequenceLayers[] = {
    {"RNN", "input_size hidden_size num_layers=1 nonlinearity=tanh bias=True batch_first=False dropout=0.0 "
     "bidirectional=False", kSteps, {}, build_recurrent, reset_recurrent, recur},
    {"GRU", "input_size hidden_size num_layers=1 bias=True batch_first=False dropout=0.0 bidirectional=False",
     kSteps, {}, build_recurrent, reset_recurrent, recur},
    {"LSTM", "input_size hidden_size num_layers=1 bias=True batch_first=False dropout=0.0 bidirectional=False "
     "proj_size=0", kSteps, {}, build_recurrent, reset_recurrent, recur},
    {"RNNCell", "input_size hidden_size bias=True nonlinearity=tanh", kSteps, {}, build_recurrent,
     reset_recurrent, recur},
    {"GRUCell", "input_size hidden_size bias=True", kSteps, {}, build_recurrent, reset_recurrent, recur},
    {"LSTMCell", "input_size hidden_size bias=True", kSteps, {}, build_recurrent, reset_recurrent, recur},
    {"MultiheadAttention", "embed_dim num_heads dropout=0.0 bias=True add_bias_kv=False add_zero_attn=False "
     "kdim=None vdim=None batch_first=False", "query key value key_padding_mask=None need_weights=True "
     "attn_mask=None average_attn_weights=True is_causal=False", {}, build_attention, reset_attention_layer,
     attend},
    {"TransformerEncoderLayer", kTransformerLayer, "src src_mask=None src_key_padding_mask=None is_causal=False",
     {}, build_transformer_layer, nullptr, encode},
    {"TransformerDecoderLayer", kTransformerLayer, kDecoding, {}, build_transformer_layer, nullptr, decode},
    {"TransformerEncoder", "num_layers", "src mask=None src_key_padding_mask=None is_causal=None", {}, nullptr,
     nullptr, run_stack},
    {"TransformerDecoder", "num_layers", kDecoding, {}, nullptr, nullptr, run_stack},
    {"Transformer", "d_model=512 nhead=8 num_encoder_layers=6 num_decoder_layers=6 dim_feedforward=2048 "
     "dropout=0.1 activation=relu layer_norm_eps=1e-5 batch_first=False norm_first=False bias=True",
     "src tgt src_mask=None tgt_mask=None memory_mask=None src_key_padding_mask=None tgt_key_padding_mask=None "
     "memory_key_padding_mask=None src_is_causal=None tgt_is_causal=None memory_is_causal=False", {},
     build_transformer, reset_transformer, transform},
};
// clang-format on

}  // namespace

std::span<const LayerKind> sequence_layers() { return kSequenceLayers; }

}  // namespace taper::detail
