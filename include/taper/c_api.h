/* The C API. A program that was linked against it runs with every later libtaper.so.1.
 *
 * A function that can fail returns a status, and taper_last_error() then returns the message. On failure,
 * every handle that the function was to return is NULL. Free each handle that you receive, once. Freeing
 * NULL does nothing. Strings are UTF-8. Any number of threads may use one program, or read one tensor, at
 * the same time. */
#ifndef TAPER_C_API_H
#define TAPER_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C. */

/* The opaque handles of a tensor, a loaded model and an optimizer. */
typedef struct taper_tensor taper_tensor;
typedef struct taper_program taper_program;
typedef struct taper_optimizer taper_optimizer;

/* Errors. */

/* The result of a function that can fail. Later releases may add values. */
typedef int32_t taper_status;

/* The values of taper_status. */
enum {
  TAPER_OK = 0,            /* Success. */
  TAPER_ERROR = 1,         /* A failure of no other kind. */
  TAPER_INDEX_ERROR = 2,   /* An index or a dimension is out of range. */
  TAPER_TYPE_ERROR = 3,    /* An argument has the wrong type. */
  TAPER_OUT_OF_MEMORY = 4, /* An allocation failed, or passed a limit. */
  TAPER_CANCELLED = 5      /* The cancel callback asked to stop. */
};

/* Returns the message of the calling thread's latest failure, which is valid until its next failure. It is
 * never NULL. */
const char* taper_last_error(void);

/* Settings of the process. */

/* Returns the library's version, such as "0.1.0". */
const char* taper_version(void);

/* These read and set the number of threads that the process computes with. */
taper_status taper_get_num_threads(int32_t* count);
taper_status taper_set_num_threads(int32_t count);

/* These read and set a limit on what a file may ask for, such as "memory_bytes". <taper/limits.h> has the
 * names. */
taper_status taper_get_limit(const char* name, int64_t* value);
taper_status taper_set_limit(const char* name, int64_t value);

/* Seeds the generator of random operators. */
taper_status taper_manual_seed(uint64_t seed);

/* Settings of the calling thread. */

/* Makes this thread's work end with TAPER_CANCELLED soon after should_stop(data) returns nonzero. Taper
 * calls the function often, on this thread, and the function must not call Taper. NULL removes the
 * callback. */
void taper_set_cancel_callback(int (*should_stop)(void* data), void* data);

/* Sets whether operators on tensors that require grad are recorded, and returns the earlier setting. */
int32_t taper_set_grad_enabled(int32_t enabled);

/* Tensors. */

/* An element type. */
typedef int32_t taper_dtype;

/* The values of taper_dtype. */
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

/* Makes a tensor over your memory, without a copy. The memory must outlive the tensor, and every result
 * that is a view of it or needs it for a gradient. Strides count elements, and NULL means row-major. A
 * column-major matrix of shape {m, n} has strides {1, m}. */
taper_status taper_tensor_wrap(void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                               const int64_t* strides, taper_tensor** tensor);

/* Makes a read-only tensor over your memory. Any call that would write to the tensor fails. */
taper_status taper_tensor_wrap_const(const void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                                     const int64_t* strides, taper_tensor** tensor);

/* Frees a tensor's handle. It does not free memory that you wrapped. */
void taper_tensor_free(taper_tensor* tensor);

/* These describe a tensor. For NULL they return TAPER_NO_DTYPE, 0 or NULL. The arrays are valid while the
 * tensor keeps its shape. */
taper_dtype taper_tensor_dtype(const taper_tensor* tensor);
int32_t taper_tensor_rank(const taper_tensor* tensor);
int64_t taper_tensor_numel(const taper_tensor* tensor);
const int64_t* taper_tensor_shape(const taper_tensor* tensor);
const int64_t* taper_tensor_strides(const taper_tensor* tensor);

/* Gives the address of the first element, for reading. The other elements follow by the strides. */
taper_status taper_tensor_data(const taper_tensor* tensor, const void** data);

/* Converts the elements to `dtype`, and writes them to `buffer` in row-major order. `count` must be the
 * number of elements. */
taper_status taper_tensor_read(const taper_tensor* tensor, taper_dtype dtype, void* buffer, int64_t count);

/* Copies `source` into `target`, and converts the dtype. The shapes must be equal. Autograd does not
 * record the copy. */
taper_status taper_tensor_copy(taper_tensor* target, const taper_tensor* source);

/* Programs. */

/* The flags of taper_load_options. */
enum {
  TAPER_LOAD_UNOPTIMIZED = 1, /* Runs the graph as it was exported. */
  TAPER_LOAD_NO_MMAP = 2,     /* Reads the file into memory, which is the default. */
  TAPER_LOAD_VERIFY = 4,      /* Checks a mapped file's checksums too, and refuses a file with none. */
  TAPER_LOAD_BFLOAT16 = 8,    /* Runs under autocast. */
  TAPER_LOAD_MMAP = 16,       /* Maps the file, which must not change while the program lives. */
  TAPER_LOAD_APPROXIMATE_TRAINING = 32, /* Allows training without what the export lost. */
  TAPER_LOAD_QUIET = 64,                /* Does not print the program's warnings on standard error. */
  TAPER_LOAD_TRAINABLE = 128 /* Makes each parameter require grad, unless the file has it frozen. */
};

/* Options of taper_load(). Zero is the default of every field but `size`. A NULL pointer in place of the
 * options means all defaults. */
typedef struct taper_load_options {
  size_t size;       /* Must be sizeof(taper_load_options). */
  const char* model; /* The name of the program to load from an archive that has several. */
  uint32_t flags;    /* Any of the TAPER_LOAD_ flags. */
  int32_t threads;   /* The maximum number of threads for one call. */
} taper_load_options;

/* Loads a .pt2 archive from torch.export.save, or a .taper file. */
taper_status taper_load(const char* path, const taper_load_options* options, taper_program** program);

/* Loads a .pt2 or .taper file from memory. The bytes are copied. */
taper_status taper_load_from_memory(const void* data, size_t size, const taper_load_options* options,
                                    taper_program** program);

/* Makes a program that shares the weights, and has its own copy of the present state. */
taper_status taper_program_clone(const taper_program* program, taper_program** clone);

/* Frees a program's handle. */
void taper_program_free(taper_program* program);

/* These give the likely oversights in the export, such as a model that was left in training mode. A text
 * is valid as long as the program. For a NULL program they return 0 and NULL, and an index past the end
 * gives NULL. */
size_t taper_program_warning_count(const taper_program* program);
const char* taper_program_warning(const taper_program* program, size_t index);

/* Describes an input, an output or a parameter. Its pointers are valid as long as the program. */
typedef struct taper_description {
  const char* name;     /* The name in the archive. */
  const int64_t* shape; /* The sizes, with -1 where a size may vary. */
  int32_t rank;         /* The number of dimensions. */
  taper_dtype dtype;    /* The element type, or TAPER_NO_DTYPE for an output of None. */
} taper_description;

/* These count the inputs, outputs and parameters, with all nesting flattened. A number is a tensor of rank
 * 0, and tied parameters count once. For NULL they return 0. */
size_t taper_program_input_count(const taper_program* program);
size_t taper_program_output_count(const taper_program* program);
size_t taper_program_parameter_count(const taper_program* program);

/* These describe the input, output or parameter at an index. */
taper_status taper_program_describe_input(const taper_program* program, size_t index,
                                          taper_description* input);
taper_status taper_program_describe_output(const taper_program* program, size_t index,
                                           taper_description* output);
taper_status taper_program_describe_parameter(const taper_program* program, size_t index,
                                              taper_description* parameter);

/* Gives a handle to a parameter, which shares its memory and its gradient with the program. */
taper_status taper_program_parameter(const taper_program* program, size_t index, taper_tensor** parameter);

/* Gives an extra file that was stored in the archive. The data ends in a null byte, which `size` does not
 * count, and is valid as long as the program. */
taper_status taper_program_extra_file(const taper_program* program, const char* name, const char** data,
                                      size_t* size);

/* Runs the model. The outputs are new row-major tensors, or NULL for an output of None. An input that has
 * a default, such as token_type_ids, may be NULL or left off the end. */
taper_status taper_program_run(const taper_program* program, taper_tensor* const* inputs, size_t input_count,
                               taper_tensor** outputs, size_t output_count);

/* Runs the model, and copies the results into your tensors. Those must have the outputs' shapes and
 * dtypes, and may have any strides. A NULL output is skipped. Autograd records nothing. A call that is
 * refused or cancelled changes no output. */
taper_status taper_program_run_into(const taper_program* program, taper_tensor* const* inputs,
                                    size_t input_count, taper_tensor* const* outputs, size_t output_count);

/* Sets the maximum number of threads for one call. 0 means the process's number. */
taper_status taper_program_set_num_threads(taper_program* program, int32_t count);

/* Restores the program's state, such as a key-value cache, to its values at load. */
taper_status taper_program_reset(taper_program* program);

/* Switches to training mode, or with 0 to eval mode. It fails if the export has lost a part of that mode.
 * The two modes may have different outputs. */
taper_status taper_program_train(taper_program* program, int32_t training);

/* Sets requires_grad on all parameters. After loading, none requires grad without TAPER_LOAD_TRAINABLE. */
taper_status taper_program_set_requires_grad(taper_program* program, int32_t requires_grad);

/* Copies weights from a .pt, safetensors or .npz file. On any mismatch it fails and changes nothing. */
taper_status taper_program_load_state_dict(taper_program* program, const char* path, int32_t strict);

/* Writes a .pt2, .taper or .onnx file, by the path's extension, with the present weights. */
taper_status taper_program_save(const taper_program* program, const char* path);

/* Operators. */

/* The kinds of taper_argument. Each names the member of `value` that holds the argument. */
enum {
  TAPER_ARGUMENT_NONE = 0,
  TAPER_ARGUMENT_TENSOR = 1,
  TAPER_ARGUMENT_TENSORS = 2,
  TAPER_ARGUMENT_INTEGER = 3,
  TAPER_ARGUMENT_INTEGERS = 4,
  TAPER_ARGUMENT_NUMBER = 5,
  TAPER_ARGUMENT_NUMBERS = 6,
  TAPER_ARGUMENT_TEXT = 7,
  TAPER_ARGUMENT_BOOL = 8, /* The value is in `integer`. */
  TAPER_ARGUMENT_DTYPE = 9 /* The value is in `integer`. */
};

/* One argument of taper_call(). */
typedef struct taper_argument {
  int32_t kind; /* One of the TAPER_ARGUMENT_ values. */
  union {
    taper_tensor* tensor;
    taper_tensor* const* tensors;
    int64_t integer;
    const int64_t* integers;
    double number;
    const double* numbers;
    const char* text;
  } value;
  size_t count;     /* The length of a list. */
  const char* name; /* The argument's name, or NULL for the next position. */
} taper_argument;

/* Calls an operator, for example to compute a loss. `name` is ATen's, such as "aten::mse_loss" or
 * "aten::add.Tensor". A list among the results is flattened, and a number becomes a tensor. The results
 * may be views, with any strides. */
taper_status taper_call(const char* name, const taper_argument* arguments, size_t argument_count,
                        taper_tensor** results, size_t result_count);

/* Gradients. */

/* The flags of taper_backward() and taper_grad(). */
enum {
  TAPER_RETAIN_GRAPH = 1, /* Allows another backward pass. */
  TAPER_CREATE_GRAPH = 2, /* Records the backward pass, for higher derivatives. It also retains the graph. */
  TAPER_ALLOW_UNUSED = 4  /* Gives NULL for an input that the outputs do not depend on. */
};

/* Sets whether autograd records operators on this tensor. */
taper_status taper_tensor_set_requires_grad(taper_tensor* tensor, int32_t requires_grad);

/* Returns 1 if autograd records operators on this tensor, and otherwise 0, as it does for NULL. */
int32_t taper_tensor_requires_grad(const taper_tensor* tensor);

/* Gives the accumulated gradient as a row-major tensor, or NULL if there is none. */
taper_status taper_tensor_grad(const taper_tensor* tensor, taper_tensor** grad);

/* Removes the accumulated gradient. */
taper_status taper_tensor_zero_grad(taper_tensor* tensor);

/* Adds to the gradient of every leaf that the outputs depend on. `grad_outputs` has one tensor for each
 * output. For outputs of one element, the array or an entry of it may be NULL. */
taper_status taper_backward(taper_tensor* const* outputs, taper_tensor* const* grad_outputs,
                            size_t output_count, uint32_t flags);

/* Gives a row-major gradient for each input, and changes no tensor's accumulated gradient. */
taper_status taper_grad(taper_tensor* const* outputs, taper_tensor* const* grad_outputs, size_t output_count,
                        taper_tensor* const* inputs, taper_tensor** grads, size_t input_count,
                        uint32_t flags);

/* Optimizers. */

/* Makes an optimizer with PyTorch's defaults. `method` is its name in lower case, such as "sgd", "adamw" or
 * "rmsprop", but not "lbfgs". Only one thread at a time may use an optimizer, and no other thread may use its
 * parameters meanwhile. */
taper_status taper_optimizer_create(const char* method, taper_tensor* const* parameters, size_t count,
                                    taper_optimizer** optimizer);

/* Sets "lr", "weight_decay" or "maximize". SGD also has "momentum", "dampening" and "nesterov". Adam and
 * AdamW also have "betas.0", "betas.1", "eps" and "amsgrad". The other optimizers' options are named
 * as in C++. */
taper_status taper_optimizer_set_option(taper_optimizer* optimizer, const char* name, double value);

/* Updates every parameter that has a gradient. */
taper_status taper_optimizer_step(taper_optimizer* optimizer);

/* Removes the gradients of the optimizer's parameters. */
taper_status taper_optimizer_zero_grad(taper_optimizer* optimizer);

/* These write and read the optimizer's state and options, as a .pt, .safetensors or .npz file. */
taper_status taper_optimizer_save(const taper_optimizer* optimizer, const char* path);
taper_status taper_optimizer_load(taper_optimizer* optimizer, const char* path);

/* Frees an optimizer. */
void taper_optimizer_free(taper_optimizer* optimizer);

/* Adapters, as in <taper/lora.h>. Each function that gives a program leaves the one that it was given without
 * the change. The two share the frozen weights, so one base model can serve many sets of adapters. */

/* Options of taper_lora_add(). Zero is the default of every field but `size`. A NULL pointer in place of the
 * options means all defaults. */
typedef struct taper_lora_options {
  size_t size;        /* Must be sizeof(taper_lora_options). */
  int64_t rank;       /* The rank of each adapter. The default is 8. */
  double alpha;       /* An update is scaled by alpha / rank. The default is 16. */
  double dropout;     /* The probability of dropping an adapter's input in training mode. */
  int64_t use_rslora; /* Divides alpha by the square root of the rank instead. */
} taper_lora_options;

/* Gives a program with an adapter on each layer whose name ends in one of the targets. Only the adapters
 * require grad afterwards. */
taper_status taper_lora_add(const taper_program* program, const char* const* targets, size_t target_count,
                            const taper_lora_options* options, taper_program** adapted);

/* Gives a program with the adapters of a folder in PEFT's format. They require grad if `trainable` is
 * nonzero. If the program has the same adapters already, both programs get the folder's values. */
taper_status taper_lora_load(const taper_program* program, const char* folder, int32_t trainable,
                             taper_program** adapted);

/* Writes the program's adapters into a folder, in PEFT's format. */
taper_status taper_lora_save(const taper_program* program, const char* folder);

/* Gives a program whose weights include the adapters' updates. A quantized layer is rounded to 8 bits, or
 * becomes a float layer if `dequantize` is nonzero. */
taper_status taper_lora_merge(const taper_program* program, int32_t dequantize, taper_program** merged);

/* Gives a program that shares the parameters, takes the target classes as its last input, and returns the
 * mean cross entropy of the logits. Targets that equal `ignore_index` do not count. */
taper_status taper_lora_with_cross_entropy(const taper_program* program, int64_t ignore_index,
                                           taper_program** with_loss);

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#ifdef __cplusplus
}
#endif
#endif
