/* Impasto's C library: SD 1, SD 2 and SDXL on a CPU or through OpenCL. docs/c-library.md is its manual.
 *
 *     impasto_bundle* bundle = NULL;
 *     impasto_model* model = NULL;
 *     impasto_model_options options;
 *     impasto_job job;
 *     static uint8_t pixels[512 * 512 * 3];
 *
 *     impasto_model_options_init(&options, sizeof options);
 *     options.checkpoint = "model.safetensors";
 *     impasto_job_init(&job, sizeof job);
 *     job.prompt = "a lighthouse at dusk";
 *     if (impasto_bundle_open("sd15.impasto", &bundle) || impasto_model_open(bundle, &options, &model) ||
 *         impasto_generate(model, &job, pixels, sizeof pixels))
 *       puts(impasto_last_error());
 *     impasto_model_free(model);
 *     impasto_bundle_free(bundle);
 *
 * Threads. Any thread may call any function. Bundles and cancel tokens may be used by several at once. A model takes
 * one call at a time, and answers a second with IMPASTO_BUSY. Callbacks run on the thread that made the call. Nothing
 * may be freed while a call uses it.
 *
 * Memory. The library keeps no pointer that it is given beyond the call, except `on_note` and its `user`. What it
 * returns it owns. Each _free takes NULL.
 *
 * Errors. No function throws, exits or prints. Text, and that includes paths, is UTF-8.
 *
 * Growth. Each struct starts with its size, and new fields go at its end. So fill one in by its _init function, and a
 * program keeps working with later releases of the library.
 */
#ifndef IMPASTO_H
#define IMPASTO_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define IMPASTO_API
#else
#define IMPASTO_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef int32_t impasto_status;
enum {
  IMPASTO_OK = 0,
  IMPASTO_CANCELLED = 1,
  IMPASTO_INVALID_ARGUMENT = 2,
  IMPASTO_IO_ERROR = 3,      /* a file cannot be opened, read or written */
  IMPASTO_DAMAGED_FILE = 4,  /* it is cut short, or is not what it should be */
  IMPASTO_UNSUPPORTED = 5,   /* a sound file of another family, architecture, type or version */
  IMPASTO_OUT_OF_MEMORY = 6, /* the job does not fit `max_memory`, or the system has too little */
  IMPASTO_NOT_FINITE = 7,    /* a network gave NaN or infinity */
  IMPASTO_BUSY = 8,
  IMPASTO_INTERNAL_ERROR = 9
};

/* The cause of this thread's last failure, and the way out. It lasts until the thread's next failure. */
IMPASTO_API const char* impasto_last_error(void);

/* ---- Bundles: what `impasto export --format bundle` writes ---- */

typedef struct impasto_bundle impasto_bundle;

IMPASTO_API impasto_status impasto_bundle_open(const char* path, impasto_bundle** bundle);
/* For an app's assets. The bytes are copied. */
IMPASTO_API impasto_status impasto_bundle_open_memory(const void* data, size_t bytes, impasto_bundle** bundle);
/* Models that were opened from it stay valid. */
IMPASTO_API void impasto_bundle_free(impasto_bundle* bundle);

/* "SD 1", "SD 2" or "SDXL". It lasts as long as the bundle. */
IMPASTO_API const char* impasto_bundle_family(const impasto_bundle* bundle);
/* Gives one of the sizes that the bundle draws and returns 1, or returns 0 if `index` is past the last. */
IMPASTO_API int32_t impasto_bundle_size(const impasto_bundle* bundle, int32_t index, int32_t* width, int32_t* height);

/* ---- Models: a checkpoint on a device ---- */

typedef struct impasto_model impasto_model;

enum { IMPASTO_DEVICE_CPU = 0, IMPASTO_DEVICE_OPENCL = 1 };
/* AUTO takes the tiled kernels on a GPU, and the plain ones on a CPU's driver or if the tiled ones fail. */
enum { IMPASTO_KERNELS_AUTO = 0, IMPASTO_KERNELS_TILED = 1, IMPASTO_KERNELS_PLAIN = 2 };
/* AUTO goes by a .yaml beside the file, its markers, name and metadata, and for SD 2 by its weights. */
enum { IMPASTO_PREDICTION_AUTO = 0, IMPASTO_PREDICTION_EPS = 1, IMPASTO_PREDICTION_V = 2 };

typedef struct impasto_model_options {
  size_t struct_size;
  const char* checkpoint; /* a safetensors or GGUF file. It stays open, and is read as weights are needed */
  /* Files that take the place of the checkpoint's own parts, or NULL. */
  const char* vae;
  const char* text_encoder;
  const char* text_encoder_2;
  const char* taesd;       /* for jobs that ask for it */
  const char* weight_type; /* NULL, or "q8_0", "q5_0", "q5_1", "q4_0" or "q4_1" to quantise on load */
  /* A folder of the app's own, on storage. OpenCL needs it, and so does a cap that is too low for a whole decode. */
  const char* cache_folder;
  const char* opencl_library; /* NULL for the usual places */
  /* Is told what the user may want to know: a guess about a file, a fallback, or what a cap costs. */
  void (*on_note)(void* user, const char* note);
  void* user;
  uint64_t max_memory;    /* bytes that the model and its job may take, on the host and the device; 0 for no cap */
  int32_t threads;        /* 0 for one on each core */
  int32_t int8;           /* 1 runs the UNet's large products in 8 bits, on the CPU */
  int32_t prediction;     /* IMPASTO_PREDICTION_ */
  int32_t device;         /* IMPASTO_DEVICE_. If OpenCL is absent or wrong the CPU takes over, with a note */
  int32_t opencl_kernels; /* IMPASTO_KERNELS_ */
  int32_t retry_opencl;   /* 1 forgets that a driver has crashed */
} impasto_model_options;

IMPASTO_API void impasto_model_options_init(impasto_model_options* options, size_t struct_size);

/* Reads and checks the files' headers, which is quick. Weights are read by the first job that needs them. */
IMPASTO_API impasto_status impasto_model_open(const impasto_bundle* bundle, const impasto_model_options* options,
                                              impasto_model** model);
IMPASTO_API void impasto_model_free(impasto_model* model);

/* Frees the weights that earlier jobs have left in memory. The next job reads them again. */
IMPASTO_API impasto_status impasto_model_release_memory(impasto_model* model);
/* What runs the next job, such as "CPU (neon, 4 threads)". It lasts as long as the model. */
IMPASTO_API const char* impasto_model_device(const impasto_model* model);

/* ---- Cancelling ---- */

typedef struct impasto_cancel_token impasto_cancel_token;

/* NULL if there is no memory. */
IMPASTO_API impasto_cancel_token* impasto_cancel_token_new(void);
/* Stops every job that has this token, within one layer, and every later one. A signal handler may call it. */
IMPASTO_API void impasto_cancel(impasto_cancel_token* token);
IMPASTO_API void impasto_cancel_token_free(impasto_cancel_token* token);

/* ---- Jobs ---- */

enum { IMPASTO_SAMPLER_EULER = 0, IMPASTO_SAMPLER_EULER_A = 1, IMPASTO_SAMPLER_DPMPP_2M = 2, IMPASTO_SAMPLER_LCM = 3 };
/* The noise of torch on an NVIDIA card, or on a CPU. */
enum { IMPASTO_RNG_PHILOX = 0, IMPASTO_RNG_CPU = 1 };
enum { IMPASTO_STAGE_LOADING = 0, IMPASTO_STAGE_ENCODING = 1, IMPASTO_STAGE_SAMPLING = 2, IMPASTO_STAGE_DECODING = 3 };

typedef struct impasto_lora {
  size_t struct_size;
  const char* path;
  double strength;      /* in the UNet */
  double text_strength; /* in the text encoders */
} impasto_lora;

/* Both strengths start at 1. */
IMPASTO_API void impasto_lora_init(impasto_lora* lora, size_t struct_size);

/* Pictures are rows from the top with no padding, and three bytes for a pixel: red, green and blue. */
typedef struct impasto_job {
  size_t struct_size;
  const char* prompt; /* with (emphasis:1.2), [less] and BREAK; A1111's other syntax is refused */
  const char* negative_prompt;
  const char* schedule; /* such as "karras". NULL is "normal", or "lcm" for that sampler */
  const uint8_t* image; /* for img2img: a picture of the job's size, or NULL */
  const uint8_t* mask;  /* for inpainting: one byte for each of its pixels, 255 where it is repainted, or NULL */
  const impasto_lora* loras;
  size_t lora_count;
  const impasto_cancel_token* cancel;
  /* `stage` is an IMPASTO_STAGE_. Loading comes before each other stage whose weights are not in memory. */
  void (*on_progress)(void* user, int32_t stage, int32_t done, int32_t total);
  /* `pixels` last until it returns. They are an eighth of the job's size, unless they come from TAESD. */
  void (*on_preview)(void* user, int32_t step, const uint8_t* pixels, int32_t width, int32_t height);
  void* user;
  uint64_t seed;
  double cfg_scale; /* 7 */
  double strength;  /* of img2img; 0.75 */
  int32_t width;    /* one of the bundle's sizes; both 0 for its first */
  int32_t height;
  int32_t steps;          /* 20 */
  int32_t sampler;        /* IMPASTO_SAMPLER_ */
  int32_t rng;            /* IMPASTO_RNG_ */
  int32_t clip_skip;      /* 1; 2 leaves out the last layer of SD 1's text encoder */
  int32_t preview_every;  /* steps between calls of `on_preview`; 1 */
  int32_t taesd_previews; /* 1 makes previews with TAESD */
  int32_t taesd_decodes;  /* 1 makes the picture with TAESD */
  int32_t reserved;       /* 0 */
} impasto_job;

IMPASTO_API void impasto_job_init(impasto_job* job, size_t struct_size);

/* The most memory that the model will hold while it runs this job next. It fails wherever the job's settings would. */
IMPASTO_API impasto_status impasto_job_memory(impasto_model* model, const impasto_job* job, uint64_t* bytes);

/* Draws into `pixels`, which has room for width * height * 3 bytes and may be the job's `image`. They are written only
 * on success. After any failure the model takes further jobs. */
IMPASTO_API impasto_status impasto_generate(impasto_model* model, const impasto_job* job, uint8_t* pixels,
                                            size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
