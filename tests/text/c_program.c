/* Calls every function of the text library's C API, and prints the results for test_c_api.py to compare.
 *
 *   c_program TALKER EMBEDDER RANKER CLASSIFIER TRANSCRIBER SOUND TOKENIZER_JSON
 *
 * Each line is a name and its values. A text is printed as the numbers of its bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <taper/text/c_api.h>

#define EXPECT(condition)                                                              \
  do {                                                                                 \
    if (!(condition)) {                                                                \
      fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, taper_last_error()); \
      exit(1);                                                                         \
    }                                                                                  \
  } while (0)
#define OK(call) EXPECT((call) == TAPER_OK)
#define REFUSED(call, words) EXPECT((call) != TAPER_OK && strstr(taper_last_error(), words))

static const char* const kTexts[] = {"A wonderful film.", "A dull film, and far too long."};

static void print_text(const char* name, const char* text, size_t size) {
  printf("%s", name);
  for (size_t i = 0; i < size; ++i) printf(" %d", (unsigned char)text[i]);
  printf("\n");
}

static void print_and_free_tensor(const char* name, taper_tensor* tensor) {
  double values[256];
  const int64_t count = taper_tensor_numel(tensor);
  EXPECT(count <= 256);
  OK(taper_tensor_read(tensor, TAPER_FLOAT64, values, count));
  printf("%s", name);
  for (int64_t i = 0; i < count; ++i) printf(" %.9g", values[i]);
  printf("\n");
  taper_tensor_free(tensor);
}

static void print_and_free_completion(const char* name, taper_completion* completion) {
  print_text(name, completion->text, completion->text_size);
  taper_completion_free(completion);
}

static taper_text_model* load(const char* path, int64_t max_length) {
  const taper_load_options load_options = {.size = sizeof load_options, .flags = TAPER_LOAD_MMAP};
  const taper_text_options options = {.size = sizeof options, .max_length = max_length};
  taper_text_model* model = NULL;
  OK(taper_text_load(path, &load_options, &options, &model));
  return model;
}

static void tokenize(taper_tokenizer* tokenizer) {
  taper_tensor* ids = NULL;
  taper_string* text = NULL;
  const void* data = NULL;
  OK(taper_tokenizer_encode(tokenizer, "", NULL, 0, &ids));
  EXPECT(taper_tensor_numel(ids) == 0);
  taper_tensor_free(ids);
  OK(taper_tokenizer_encode(tokenizer, kTexts[0], NULL, 1, &ids));
  EXPECT(taper_tensor_dtype(ids) == TAPER_INT32);
  OK(taper_tensor_data(ids, &data));
  OK(taper_tokenizer_decode(tokenizer, data, (size_t)taper_tensor_numel(ids), 1, &text));
  EXPECT(strcmp(text->text, kTexts[0]) == 0 && text->size == strlen(kTexts[0]));
  print_and_free_tensor("ids", ids);
  taper_string_free(text);
  taper_tokenizer_free(tokenizer);
}

static int always(void* data) { return data == NULL; }

static void generate(const char* path) {
  taper_text_model* model = load(path, 0);
  EXPECT(strcmp(taper_text_model_task(model), "text-generation") == 0 && *taper_text_model_name(model));
  taper_generate_options options = {.size = sizeof options, .max_new_tokens = 10};
  taper_completion* completions[2];
  OK(taper_generate(model, kTexts, 2, &options, completions));
  EXPECT(completions[0]->token_count == 10 && completions[0]->finish_reason == TAPER_FINISH_LENGTH);
  print_and_free_completion("first", completions[0]);
  print_and_free_completion("second", completions[1]);

  const taper_message messages[] = {{"system", "Be brief.", NULL}, {"user", "Hello", "{\"name\": \"a\"}"}};
  options.flags = TAPER_GENERATE_SAMPLE | TAPER_GENERATE_SEEDED;
  options.temperature = 0.8;
  options.top_k = -1;
  OK(taper_chat(model, messages, 2, &options, completions));
  print_and_free_completion("chat", completions[0]);

  /* A struct from a later release is accepted, unless it sets a field that this release lacks. */
  struct {
    taper_generate_options known;
    int64_t later;
  } longer = {options, 0};
  longer.known.size = sizeof longer;
  taper_stream* stream = NULL;
  OK(taper_stream_prompt(model, "a", &longer.known, &stream));
  taper_stream_cancel(stream);
  OK(taper_stream_result(stream, completions));
  EXPECT(completions[0]->finish_reason == TAPER_FINISH_CANCELLED);
  taper_completion_free(completions[0]);
  taper_stream_free(stream);
  longer.later = 1;
  REFUSED(taper_stream_prompt(model, "a", &longer.known, &stream), "unknown to Taper");
  EXPECT(stream == NULL);
  longer.known.size = 0;
  REFUSED(taper_stream_prompt(model, "a", &longer.known, &stream), "sizeof(taper_generate_options)");
  const char* const with_null[] = {"a", NULL};
  REFUSED(taper_generate(model, with_null, 2, NULL, completions), "NULL at index 1");
  EXPECT(completions[0] == NULL && completions[1] == NULL);
  taper_set_cancel_callback(always, NULL);
  EXPECT(taper_generate(model, kTexts, 2, &options, completions) == TAPER_CANCELLED);
  taper_set_cancel_callback(NULL, NULL);

  /* A stream and a tokenizer outlive their model's handle. */
  taper_tokenizer* tokenizer = NULL;
  OK(taper_text_model_tokenizer(model, &tokenizer));
  OK(taper_stream_chat(model, messages, 2, &options, &stream));
  taper_text_model_free(model);
  tokenize(tokenizer);
  char joined[256];
  size_t length = 0;
  while (1) {
    const char* piece = NULL;
    size_t size = 0;
    OK(taper_stream_next(stream, &piece, &size));
    if (!piece) break;
    EXPECT(length + size <= sizeof joined);
    memcpy(joined + length, piece, size);
    length += size;
  }
  print_text("streamed", joined, length);
  taper_stream_free(stream);
}

static void encode(const char* embedder, const char* ranker, const char* classifier) {
  taper_tensor* result = NULL;
  taper_usage usage[2];
  taper_text_model* model = load(embedder, 20);
  OK(taper_embed(model, kTexts, 2, NULL, &result, usage));
  EXPECT(usage[0].truncated == 0 && usage[1].truncated > 0);
  EXPECT(usage[1].tokens == taper_text_model_max_length(model));
  print_and_free_tensor("vectors", result);
  const taper_embed_options embed = {.size = sizeof embed, .prompt_name = "unknown"};
  REFUSED(taper_embed(model, kTexts, 2, &embed, &result, NULL), "unknown");
  REFUSED(taper_rerank(model, "film", kTexts, 2, &result, NULL), "cannot rerank");
  taper_text_model_free(model);

  model = load(ranker, 0);
  OK(taper_rerank(model, "film", kTexts, 2, &result, NULL));
  print_and_free_tensor("logits", result);
  taper_text_model_free(model);

  model = load(classifier, 0);
  const taper_classify_options classify = {.size = sizeof classify, .top_k = -1};
  taper_labels* labels = NULL;
  OK(taper_classify(model, kTexts, 2, &classify, &labels, NULL));
  EXPECT(labels->count == 4 && labels->labels[2].text == 1);
  EXPECT(strcmp(labels->labels[0].label, "POSITIVE") == 0 &&
         strcmp(labels->labels[2].label, "NEGATIVE") == 0);
  printf("scores %.9g %.9g\n", labels->labels[0].score, labels->labels[2].score);
  taper_labels_free(labels);
  taper_text_model_free(model);
}

static void transcribe(const char* path, const char* sound) {
  taper_text_model* model = load(path, 0);
  taper_transcribe_options options = {.size = sizeof options, .flags = TAPER_TRANSCRIBE_TIMESTAMPS};
  taper_transcript* transcript = NULL;
  OK(taper_transcribe_file(model, sound, &options, &transcript));
  EXPECT(transcript->segment_count == 1 && strcmp(transcript->segments[0].text, transcript->text) == 0);
  EXPECT(strcmp(transcript->language, "en") == 0 && transcript->segments[0].end > 1);
  print_text("transcript", transcript->text, strlen(transcript->text));
  taper_transcript_free(transcript);

  static const float silence[4000];
  options.language = "de";
  OK(taper_transcribe(model, silence, 4000, 8000, &options, &transcript));
  EXPECT(transcript->duration == 0.5 && strcmp(transcript->language, "de") == 0);
  taper_transcript_free(transcript);
  options.flags = 4;
  REFUSED(taper_transcribe(model, silence, 4000, 8000, &options, &transcript), "flags 4 are unknown");
  taper_text_model_free(model);
}

int main(int argc, char** argv) {
  EXPECT(argc == 8);
  generate(argv[1]);
  encode(argv[2], argv[3], argv[4]);
  transcribe(argv[5], argv[6]);
  taper_tokenizer* tokenizer = NULL;
  OK(taper_tokenizer_load(argv[7], &tokenizer));
  tokenize(tokenizer);

  taper_text_model* model = NULL;
  REFUSED(taper_text_load("missing.pt2", NULL, NULL, &model), "missing.pt2");
  REFUSED(taper_text_model_tokenizer(NULL, &tokenizer), "'model' is NULL");
  EXPECT(!taper_text_model_name(NULL) && !taper_text_model_task(NULL) && !taper_text_model_max_length(NULL));
  taper_text_model_free(NULL);
  taper_tokenizer_free(NULL);
  taper_string_free(NULL);
  taper_labels_free(NULL);
  taper_completion_free(NULL);
  taper_stream_cancel(NULL);
  taper_stream_free(NULL);
  taper_transcript_free(NULL);
  return 0;
}
