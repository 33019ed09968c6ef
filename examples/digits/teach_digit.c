/* Teaches the digit reader, from C, to take a drawing for another digit, and saves it.
 *   teach_digit digits.pt2 three.txt 8 taught.pt2 */
#include <stdio.h>
#include <stdlib.h>
#include <taper/c_api.h>

enum { kSide = 16, kDigits = 10, kSteps = 30, kMostParameters = 64 };

static void check(taper_status status) {
  if (status == TAPER_OK) return;
  fprintf(stderr, "%s\n", taper_last_error());
  exit(1);
}

static void print_description(const char* role, taper_description description) {
  printf("%s '%s':", role, description.name);
  for (int32_t d = 0; d < description.rank; ++d) printf(" %lld", (long long)description.shape[d]);
  printf("\n");
}

static int best_digit(const taper_program* model, taper_tensor* image) {
  float scores[kDigits];
  taper_tensor* output;
  check(taper_tensor_wrap(scores, TAPER_FLOAT32, 2, (int64_t[]){1, kDigits}, NULL, &output));
  check(taper_program_run_into(model, &image, 1, &output, 1));
  taper_tensor_free(output);
  int best = 0;
  for (int digit = 1; digit < kDigits; ++digit) best = scores[digit] > scores[best] ? digit : best;
  return best;
}

static void teach(taper_program* model, taper_tensor* image, int64_t digit) {
  taper_tensor* parameters[kMostParameters];
  size_t count = 0;
  for (; count < taper_program_parameter_count(model) && count < kMostParameters; ++count)
    check(taper_program_parameter(model, count, &parameters[count]));
  taper_optimizer* optimizer;
  taper_tensor* label;
  check(taper_program_set_requires_grad(model, 1));
  check(taper_optimizer_create("adam", parameters, count, &optimizer));
  check(taper_optimizer_set_option(optimizer, "lr", 0.002));
  check(taper_tensor_wrap_const(&digit, TAPER_INT64, 1, (int64_t[]){1}, NULL, &label));

  for (int step = 0; step < kSteps; ++step) {
    taper_tensor *scores, *loss;
    check(taper_program_run(model, &image, 1, &scores, 1));
    const taper_argument arguments[] = {{.kind = TAPER_ARGUMENT_TENSOR, .value.tensor = scores},
                                        {.kind = TAPER_ARGUMENT_TENSOR, .value.tensor = label}};
    check(taper_call("aten::cross_entropy_loss", arguments, 2, &loss, 1));
    check(taper_optimizer_zero_grad(optimizer));
    check(taper_backward(&loss, NULL, 1, 0));
    check(taper_optimizer_step(optimizer));
    double value;
    check(taper_tensor_read(loss, TAPER_FLOAT64, &value, 1));
    if (step < 3) printf("Loss: %.6f\n", value);
    taper_tensor_free(loss);
    taper_tensor_free(scores);
  }

  taper_tensor_free(label);
  taper_optimizer_free(optimizer);
  for (size_t i = 0; i < count; ++i) taper_tensor_free(parameters[i]);
}

int main(int argc, char** argv) {
  if (argc != 5) {
    fprintf(stderr, "usage: teach_digit MODEL DRAWING DIGIT OUTPUT\n");
    return 2;
  }
  FILE* drawing = fopen(argv[2], "r");
  if (!drawing) {
    perror(argv[2]);
    return 1;
  }
  float pixels[kSide][kSide] = {{0}};
  for (int c, x = 0, y = 0; y < kSide && (c = fgetc(drawing)) != EOF;) {
    if (c == '\n') {
      x = 0;
      ++y;
    } else if (x < kSide)
      pixels[y][x++] = c == '#' ? 1 : 0;
  }
  fclose(drawing);

  taper_program* model;
  taper_description description;
  check(taper_load(argv[1], NULL, &model));
  check(taper_program_describe_input(model, 0, &description));
  print_description("Input", description);
  check(taper_program_describe_output(model, 0, &description));
  print_description("Output", description);

  taper_tensor* image;
  check(taper_tensor_wrap_const(pixels, TAPER_FLOAT32, 4, (int64_t[]){1, 1, kSide, kSide}, NULL, &image));
  printf("Before: %d\n", best_digit(model, image));
  teach(model, image, strtol(argv[3], NULL, 10));
  printf("After: %d\n", best_digit(model, image));
  check(taper_program_save(model, argv[4]));
  taper_tensor_free(image);
  taper_program_free(model);
  return 0;
}
