/* The C API. A program that was linked against it runs with every later libtaper.so.1.
 *
 * A function that can fail returns a status, and taper_last_error() has the words. On failure each handle
 * that it was to return is NULL. Every handle that you receive is yours to free, once; freeing NULL does
 * nothing. Strings are UTF-8. Any number of threads may use one program, or read one tensor, at a time. */
#ifndef TAPER_C_API_H
#define TAPER_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C. */

typedef struct taper_tensor taper_tensor;
typedef struct taper_program taper_program;
typedef struct taper_optimizer taper_optimizer;

/* Errors. Later releases may add to these. */

typedef int32_t taper_status;
enum {
  TAPER_OK = 0,
  TAPER_ERROR = 1,
  TAPER_INDEX_ERROR = 2,
  TAPER_TYPE_ERROR = 3,
  TAPER_OUT_OF_MEMORY = 4,
  TAPER_CANCELLED = 5
};

/* The message of this thread's latest failure, until its next. Never NULL. */
const char* taper_last_error(void);

/* Settings of the process. */

const char* taper_version(void);
taper_status taper_get_num_threads(int32_t* count);
taper_status taper_set_num_threads(int32_t count);
/* <taper/limits.h> has the names. */
taper_status taper_get_limit(const char* name, int64_t* value);
taper_status taper_set_limit(const char* name, int64_t value);
taper_status taper_manual_seed(uint64_t seed);

/* Settings of the calling thread. */

/* Work ends with TAPER_CANCELLED soon after should_stop(data) is nonzero. That is called on this thread,
 * often, and must not call Taper. NULL removes it. */
void taper_set_cancel_callback(int (*should_stop)(void* data), void* data);
/* Whether what is computed from tensors that require grad is recorded. Returns the setting before. */
int32_t taper_set_grad_enabled(int32_t enabled);

/* Tensors. */

typedef int32_t taper_dtype;
enum {
  TAPER_NO_DTYPE = -1,
  TAPER_BOOL = 0,
  TAPER_UINT8 = 1,
  TAPER_INT8 = 2,
  TAPER_INT16 = 3,
  TAPER_INT32 = 4,
  TAPER_INT64 = 5,
  TAPER_UINT16 = 6,
  TAPER_UINT32 = 7,
  TAPER_UINT64 = 8,
  TAPER_FLOAT16 = 9,
  TAPER_BFLOAT16 = 10,
  TAPER_FLOAT32 = 11,
  TAPER_FLOAT64 = 12,
  TAPER_COMPLEX64 = 13,
  TAPER_COMPLEX128 = 14
};

/* A tensor over your memory, with no copy. The memory must outlive the tensor, and every result that is a
 * view of it or needs it for a gradient. Strides count elements, and NULL means row-major: a column-major
 * matrix of shape {m, n} has strides {1, m}. */
taper_status taper_tensor_wrap(void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                               const int64_t* strides, taper_tensor** tensor);
/* The same, but whatever would write to it fails. */
taper_status taper_tensor_wrap_const(const void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                                     const int64_t* strides, taper_tensor** tensor);
void taper_tensor_free(taper_tensor* tensor);

/* For NULL these give TAPER_NO_DTYPE, 0 or NULL. The arrays last while the tensor keeps its shape. */
taper_dtype taper_tensor_dtype(const taper_tensor* tensor);
int32_t taper_tensor_rank(const taper_tensor* tensor);
int64_t taper_tensor_numel(const taper_tensor* tensor);
const int64_t* taper_tensor_shape(const taper_tensor* tensor);
const int64_t* taper_tensor_strides(const taper_tensor* tensor);

/* The first element, to read. The others follow by the strides. */
taper_status taper_tensor_data(const taper_tensor* tensor, const void** data);
/* Converts the elements to `dtype`, and writes them in row-major order. `count` must be their number. */
taper_status taper_tensor_read(const taper_tensor* tensor, taper_dtype dtype, void* buffer, int64_t count);
/* The shapes must be equal. It converts, and autograd does not record it. */
taper_status taper_tensor_copy(taper_tensor* target, const taper_tensor* source);

/* Programs. */

enum {
  TAPER_LOAD_UNOPTIMIZED = 1, /* Run the graph as it was exported. */
  TAPER_LOAD_NO_MMAP = 2,     /* Read the file into memory, which is the default. */
  TAPER_LOAD_VERIFY = 4,      /* Check a mapped file's checksums too, and refuse a file that has none. */
  TAPER_LOAD_BFLOAT16 = 8,    /* Run under autocast. */
  TAPER_LOAD_MMAP = 16,       /* Map the file, which must then stay as it is while the program lives. */
  TAPER_LOAD_APPROXIMATE_TRAINING = 32, /* Allow training and gradients without what the export lost. */
  TAPER_LOAD_QUIET = 64                 /* Do not print the program's warnings on standard error. */
};

/* Set `size` to sizeof(taper_load_options). Zero is every other field's default, and NULL stands for them
 * all. */
typedef struct taper_load_options {
  size_t size;
  const char* model; /* Which of an archive's several programs. */
  uint32_t flags;
  int32_t threads; /* The most that one call uses. */
} taper_load_options;

taper_status taper_load(const char* path, const taper_load_options* options, taper_program** program);
/* The bytes are copied. */
taper_status taper_load_from_memory(const void* data, size_t size, const taper_load_options* options,
                                    taper_program** program);
/* The clone shares the weights, and has its own copy of the present state. */
taper_status taper_program_clone(const taper_program* program, taper_program** clone);
void taper_program_free(taper_program* program);

/* What looks like an oversight in the export, such as a model left in training mode. A text lasts as long as
 * the program. They give 0 and NULL for NULL, and the second gives NULL past the end. */
size_t taper_program_warning_count(const taper_program* program);
const char* taper_program_warning(const taper_program* program, size_t index);

/* An input, an output or a parameter. Its pointers last as long as the program. */
typedef struct taper_description {
  const char* name;
  const int64_t* shape; /* -1 where a size may vary. */
  int32_t rank;
  taper_dtype dtype; /* TAPER_NO_DTYPE for an output of None. */
} taper_description;

/* With all nesting flattened. A number is a tensor of rank 0, and tied parameters count once. 0 for NULL. */
size_t taper_program_input_count(const taper_program* program);
size_t taper_program_output_count(const taper_program* program);
size_t taper_program_parameter_count(const taper_program* program);
taper_status taper_program_describe_input(const taper_program* program, size_t index,
                                          taper_description* input);
taper_status taper_program_describe_output(const taper_program* program, size_t index,
                                           taper_description* output);
taper_status taper_program_describe_parameter(const taper_program* program, size_t index,
                                              taper_description* parameter);
/* It shares memory and its gradient with the program. */
taper_status taper_program_parameter(const taper_program* program, size_t index, taper_tensor** parameter);
/* An entry of the archive's extra/ folder. It ends in a null byte, which `size` does not count, and lasts as
 * long as the program. */
taper_status taper_program_extra_file(const taper_program* program, const char* name, const char** data,
                                      size_t* size);

/* Returns new row-major tensors, and NULL for an output of None. An input that has a default, such as
 * token_type_ids, may be NULL, or left off the end. */
taper_status taper_program_run(const taper_program* program, taper_tensor* const* inputs, size_t input_count,
                               taper_tensor** outputs, size_t output_count);
/* Writes to your tensors, which must have the outputs' shapes and dtypes, and may have any strides. It passes
 * over a NULL one, and records nothing for autograd. A call that is refused or cancelled changes none. */
taper_status taper_program_run_into(const taper_program* program, taper_tensor* const* inputs,
                                    size_t input_count, taper_tensor* const* outputs, size_t output_count);

/* 0 is the process's number. */
taper_status taper_program_set_num_threads(taper_program* program, int32_t count);
/* Puts the state back as it was loaded. */
taper_status taper_program_reset(taper_program* program);
/* Sets the mode. It refuses one that the export has lost a part of. The outputs may differ between the two.
 */
taper_status taper_program_train(taper_program* program, int32_t training);
/* Of all its parameters. Nothing requires grad until asked. */
taper_status taper_program_set_requires_grad(taper_program* program, int32_t requires_grad);
/* From a .pt, safetensors or .npz file. On a mismatch nothing changes. */
taper_status taper_program_load_state_dict(taper_program* program, const char* path, int32_t strict);
/* Writes .pt2, .taper or .onnx, by the extension, with the present weights. */
taper_status taper_program_save(const taper_program* program, const char* path);

/* Operators, for what stands around a model, such as a loss. */

enum {
  TAPER_ARGUMENT_NONE = 0,
  TAPER_ARGUMENT_TENSOR = 1,
  TAPER_ARGUMENT_TENSORS = 2,
  TAPER_ARGUMENT_INTEGER = 3,
  TAPER_ARGUMENT_INTEGERS = 4,
  TAPER_ARGUMENT_NUMBER = 5,
  TAPER_ARGUMENT_NUMBERS = 6,
  TAPER_ARGUMENT_TEXT = 7,
  TAPER_ARGUMENT_BOOL = 8, /* In `integer`. */
  TAPER_ARGUMENT_DTYPE = 9 /* In `integer`. */
};

typedef struct taper_argument {
  int32_t kind;
  union {
    taper_tensor* tensor;
    taper_tensor* const* tensors;
    int64_t integer;
    const int64_t* integers;
    double number;
    const double* numbers;
    const char* text;
  } value;
  size_t count;     /* Of a list. */
  const char* name; /* NULL for the next position. */
} taper_argument;

/* `name` is ATen's, such as "aten::mse_loss" or "aten::add.Tensor". A list among the results is spread out,
 * and a number becomes a tensor. They may be views, with any strides. */
taper_status taper_call(const char* name, const taper_argument* arguments, size_t argument_count,
                        taper_tensor** results, size_t result_count);

/* Gradients. */

enum {
  TAPER_RETAIN_GRAPH = 1, /* Allow another backward pass. */
  TAPER_CREATE_GRAPH = 2, /* Record this one, for higher derivatives. It implies the first. */
  TAPER_ALLOW_UNUSED = 4  /* An input that the outputs do not depend on gets NULL. */
};

taper_status taper_tensor_set_requires_grad(taper_tensor* tensor, int32_t requires_grad);
/* What backward passes have added up, row-major, or NULL if there is none. */
taper_status taper_tensor_grad(const taper_tensor* tensor, taper_tensor** grad);
taper_status taper_tensor_zero_grad(taper_tensor* tensor);
/* Adds to the gradient of every leaf. `grad_outputs` has one tensor for each output. It, or an entry of it,
 * may be NULL for outputs of one element. */
taper_status taper_backward(taper_tensor* const* outputs, taper_tensor* const* grad_outputs,
                            size_t output_count, uint32_t flags);
/* Returns a row-major gradient for each input, and adds to none. */
taper_status taper_grad(taper_tensor* const* outputs, taper_tensor* const* grad_outputs, size_t output_count,
                        taper_tensor* const* inputs, taper_tensor** grads, size_t input_count,
                        uint32_t flags);

/* Optimizers. One thread at a time may use one, and no other may meanwhile use its parameters. */

/* `method` is "sgd", "adam" or "adamw", with PyTorch's defaults. */
taper_status taper_optimizer_create(const char* method, taper_tensor* const* parameters, size_t count,
                                    taper_optimizer** optimizer);
/* "lr", "weight_decay" and "maximize". For SGD also "momentum", "dampening" and "nesterov", and for the
 * others "betas.0", "betas.1", "eps" and "amsgrad". */
taper_status taper_optimizer_set_option(taper_optimizer* optimizer, const char* name, double value);
taper_status taper_optimizer_step(taper_optimizer* optimizer);
taper_status taper_optimizer_zero_grad(taper_optimizer* optimizer);
/* Its state and options, in a .pt, .safetensors or .npz file. */
taper_status taper_optimizer_save(const taper_optimizer* optimizer, const char* path);
taper_status taper_optimizer_load(taper_optimizer* optimizer, const char* path);
void taper_optimizer_free(taper_optimizer* optimizer);

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#ifdef __cplusplus
}
#endif
#endif
