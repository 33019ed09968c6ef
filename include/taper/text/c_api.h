/* The C API of the text library, which is libtaper_text.so.1. The rules of <taper/c_api.h> hold here too: for
 * errors, handles, threads and cancelling.
 *
 * Every struct of options starts with its `size`, so that later releases can add fields. Zero is the default
 * of every other field, and a NULL pointer in place of the options means all defaults. Taper allocates the
 * structs of results, and later releases may add fields at their ends. */
#ifndef TAPER_TEXT_C_API_H
#define TAPER_TEXT_C_API_H

#include <taper/c_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C. */

/* The opaque handles of a text model, a tokenizer and a text that is being generated. */
typedef struct taper_text_model taper_text_model;
typedef struct taper_tokenizer taper_tokenizer;
typedef struct taper_stream taper_stream;

/* Models. */

/* The flags of taper_text_options. */
enum {
  TAPER_TEXT_NO_SHARED_PREFIXES = 1 /* A prompt never reuses the keys and values of an earlier one. */
};

/* Options of taper_text_load(), besides those of the program. */
typedef struct taper_text_options {
  size_t size;        /* Must be sizeof(taper_text_options). */
  int64_t max_length; /* The most tokens in one input or conversation, if fewer than the model allows. */
  int64_t max_batch;  /* The most conversations in one step. The default is 32. */
  int64_t
      max_cache_bytes; /* The most memory for keys and values. The default is a quarter of the machine's. */
  uint64_t flags;      /* Any of the TAPER_TEXT_ flags. */
} taper_text_options;

/* Loads a .pt2 or .taper file that `python -m taper.export` wrote. */
taper_status taper_text_load(const char* path, const taper_load_options* load_options,
                             const taper_text_options* options, taper_text_model** model);

/* Frees a model's handle. Its tokenizers and streams stay valid. */
void taper_text_model_free(taper_text_model* model);

/* These give the name under which the model was exported, its task, such as "embedding", and the most tokens
 * in one input. The texts are valid as long as the handle. For NULL they return NULL or 0. */
const char* taper_text_model_name(const taper_text_model* model);
const char* taper_text_model_task(const taper_text_model* model);
int64_t taper_text_model_max_length(const taper_text_model* model);

/* Tokenizers. */

/* A text that Taper has allocated. */
typedef struct taper_string {
  const char* text; /* It ends in a null byte, and may have others. */
  size_t size;      /* The number of bytes before the last null byte. */
} taper_string;

/* Frees a text. */
void taper_string_free(taper_string* string);

/* Gives a model's tokenizer. */
taper_status taper_text_model_tokenizer(const taper_text_model* model, taper_tokenizer** tokenizer);

/* Reads a tokenizer.json. */
taper_status taper_tokenizer_load(const char* path, taper_tokenizer** tokenizer);

/* Frees a tokenizer's handle. */
void taper_tokenizer_free(taper_tokenizer* tokenizer);

/* Gives the ids of a text as an int32 tensor of rank 1. `pair` is a second text, or NULL. */
taper_status taper_tokenizer_encode(const taper_tokenizer* tokenizer, const char* text, const char* pair,
                                    int32_t add_special_tokens, taper_tensor** ids);

/* Gives the text of some ids. */
taper_status taper_tokenizer_decode(const taper_tokenizer* tokenizer, const int32_t* ids, size_t count,
                                    int32_t skip_special_tokens, taper_string** text);

/* Embedding, reranking and classifying. */

/* How much of one text a model read. The functions below take NULL, or an array with room for each text. */
typedef struct taper_usage {
  int64_t tokens;    /* The tokens that were read. */
  int64_t truncated; /* The tokens that were cut off, because the text was too long. */
} taper_usage;

/* Options of taper_embed(). */
typedef struct taper_embed_options {
  size_t size;             /* Must be sizeof(taper_embed_options). */
  const char* prompt_name; /* The name of one of the model's prompts, such as "query". */
} taper_embed_options;

/* Gives a row-major tensor with a row for each text. */
taper_status taper_embed(const taper_text_model* model, const char* const* texts, size_t count,
                         const taper_embed_options* options, taper_tensor** vectors, taper_usage* usage);

/* Gives a tensor with a logit for each passage. A higher one means a better answer to the query. */
taper_status taper_rerank(const taper_text_model* model, const char* query, const char* const* passages,
                          size_t count, taper_tensor** logits, taper_usage* usage);

/* Options of taper_classify(). */
typedef struct taper_classify_options {
  size_t size;                      /* Must be sizeof(taper_classify_options). */
  int64_t top_k;                    /* How many labels each text gets. The default is 1, and -1 means all. */
  const char* const* text_pairs;    /* A second text for each text, as a model of entailment takes. */
  const char* aggregation_strategy; /* For a model of tokens, "simple" joins the tokens of each entity. */
} taper_classify_options;

/* One label of a text. */
typedef struct taper_label {
  size_t text;       /* The index of the text. */
  const char* label; /* The name of the class. */
  size_t begin;      /* For a model of tokens, the first byte that the label applies to. */
  size_t end;        /* The byte after the last one. */
  float score;       /* The probability. */
} taper_label;

/* The labels of all texts, in the order of the texts. */
typedef struct taper_labels {
  const taper_label* labels; /* The array. */
  size_t count;              /* Its length. */
} taper_labels;

/* Gives each text's likeliest labels, or for a model of tokens, its labelled spans. */
taper_status taper_classify(const taper_text_model* model, const char* const* texts, size_t count,
                            const taper_classify_options* options, taper_labels** labels, taper_usage* usage);

/* Frees the labels. */
void taper_labels_free(taper_labels* labels);

/* Generating. */

/* The flags of taper_generate_options. */
enum {
  TAPER_GENERATE_SAMPLE = 1,       /* Draws each token at random. */
  TAPER_GENERATE_GREEDY = 2,       /* Takes the likeliest token, even if the model's configuration draws. */
  TAPER_GENERATE_SEEDED = 4,       /* Draws with `seed`, even if that is 0. */
  TAPER_GENERATE_SLIDE_CONTEXT = 8 /* Lets a full context forget its older half. */
};

/* Options of generating, with the names and meanings of <taper/text/generation.h>. A field that is zero comes
 * from the model's generation configuration. */
typedef struct taper_generate_options {
  size_t size;               /* Must be sizeof(taper_generate_options). */
  uint64_t flags;            /* Any of the TAPER_GENERATE_ flags. */
  int64_t max_new_tokens;    /* The most new tokens. */
  double temperature;        /* Divides the logits before a draw. */
  int64_t top_k;             /* Draws among that many likeliest tokens. -1 keeps all. */
  double top_p;              /* Draws among the likeliest tokens that add up to this. */
  double min_p;              /* Draws among the tokens with this share of the likeliest's probability. */
  double repetition_penalty; /* Above 1, it makes earlier tokens less likely. */
  int64_t num_beams;         /* Above 1, it is the width of a beam search. */
  uint64_t seed;             /* Makes the draws repeatable. */
  const char* const* stop_strings;  /* The text ends before the first of these. */
  size_t stop_string_count;         /* The number of stop strings. */
  int64_t prompt_lookup_num_tokens; /* Guesses that many tokens ahead from the prompt. */
  const char* template_variables;   /* For a chat, a JSON object of variables for the template. */
} taper_generate_options;

/* One turn of a conversation. */
typedef struct taper_message {
  const char* role;    /* Such as "system", "user" or "assistant". */
  const char* content; /* The text. */
  const char* extra;   /* A JSON object of further members for the template, or NULL. */
} taper_message;

/* The values of taper_completion's `finish_reason`. */
enum {
  TAPER_FINISH_STOP = 0,     /* An end token or a stop string came. */
  TAPER_FINISH_LENGTH = 1,   /* The text reached its limit. */
  TAPER_FINISH_CANCELLED = 2 /* taper_stream_cancel() ended it. */
};

/* The whole result for one prompt. */
typedef struct taper_completion {
  const char* text;      /* The new text. It ends in a null byte, and may have others. */
  size_t text_size;      /* The number of bytes before the last null byte. */
  const int32_t* tokens; /* The new tokens. */
  size_t token_count;    /* Their number. */
  int64_t prompt_tokens; /* The number of tokens in the prompt. */
  int32_t finish_reason; /* One of the TAPER_FINISH_ values. */
} taper_completion;

/* Frees a completion. */
void taper_completion_free(taper_completion* completion);

/* Continues the prompts as one batch. `completions` has room for each. */
taper_status taper_generate(const taper_text_model* model, const char* const* prompts, size_t count,
                            const taper_generate_options* options, taper_completion** completions);

/* Gives the assistant's next message. */
taper_status taper_chat(const taper_text_model* model, const taper_message* messages, size_t count,
                        const taper_generate_options* options, taper_completion** completion);

/* These add a prompt or a conversation to the model's running batch, and return at once. Only one thread at a
 * time may wait for a stream. */
taper_status taper_stream_prompt(const taper_text_model* model, const char* prompt,
                                 const taper_generate_options* options, taper_stream** stream);
taper_status taper_stream_chat(const taper_text_model* model, const taper_message* messages, size_t count,
                               const taper_generate_options* options, taper_stream** stream);

/* Waits for the next piece of text, and gives NULL at the end. The piece is valid until the next call for
 * this stream. `size` gets its number of bytes, and may be NULL. */
taper_status taper_stream_next(taper_stream* stream, const char** piece, size_t* size);

/* Waits for the end. The result has the whole text, with the pieces that were given before. */
taper_status taper_stream_result(taper_stream* stream, taper_completion** completion);

/* Ends a stream's work, and any wait for it. Any thread may call it at any time. */
void taper_stream_cancel(taper_stream* stream);

/* Cancels a stream's work, and frees it. */
void taper_stream_free(taper_stream* stream);

/* Speech. */

/* The flags of taper_transcribe_options. */
enum {
  TAPER_TRANSCRIBE_TIMESTAMPS = 1, /* Fills the transcript's segments. */
  TAPER_TRANSCRIBE_TRANSLATE = 2   /* Translates to English. */
};

/* Options of transcribing. */
typedef struct taper_transcribe_options {
  size_t size;          /* Must be sizeof(taper_transcribe_options). */
  uint64_t flags;       /* Any of the TAPER_TRANSCRIBE_ flags. */
  const char* language; /* The code of the spoken language, such as "en". By default it is detected. */
  const char* prompt;   /* Text that came before the sound, which steers spelling and style. */
  int64_t num_beams;    /* Above 1, it is the width of a beam search. */
} taper_transcribe_options;

/* A stretch of speech. */
typedef struct taper_segment {
  double start;     /* In seconds. */
  double end;       /* In seconds. */
  const char* text; /* What is said. */
} taper_segment;

/* All that transcribing finds. */
typedef struct taper_transcript {
  const char* text;              /* What is said. */
  const char* language;          /* The language's code, or empty for a model that knows only one. */
  double duration;               /* The length of the sound in seconds. */
  const taper_segment* segments; /* The array of segments. */
  size_t segment_count;          /* Its length. */
} taper_transcript;

/* Transcribes one channel of samples from -1 to 1. A `sampling_rate` of 0 means the model's own. */
taper_status taper_transcribe(const taper_text_model* model, const float* samples, size_t count,
                              int64_t sampling_rate, const taper_transcribe_options* options,
                              taper_transcript** transcript);

/* Transcribes a WAV, FLAC or Ogg file. */
taper_status taper_transcribe_file(const taper_text_model* model, const char* path,
                                   const taper_transcribe_options* options, taper_transcript** transcript);

/* Frees a transcript. */
void taper_transcript_free(taper_transcript* transcript);

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#ifdef __cplusplus
}
#endif
#endif
