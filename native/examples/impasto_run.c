/* impasto-run: one picture from the command line, with nothing but impasto.h. It is also the library's example. */
#include <ctype.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "impasto.h"
#include "pictures.h"

#define MAX_LORAS 64

static const char kUsage[] =
    "usage: impasto-run PROMPT --bundle FILE -m CHECKPOINT [options]\n"
    "\n"
    "The options are those of impasto generate, with their long names too.\n"
    "  -o FILE                the PNG to write, which must not exist without --force (picture.png)\n"
    "  -n TEXT                the negative prompt\n"
    "  -W N, -H N             one of the bundle's sizes (its first)\n"
    "  --steps N  --cfg-scale X  -s SEED  --clip-skip N\n"
    "  --sampler NAME         euler, euler_a, dpm++2m or lcm\n"
    "  --scheduler NAME       normal, karras, exponential, sgm_uniform, ays, trailing, lcm and others\n"
    "  --rng NAME             philox or cpu\n"
    "  -i FILE.ppm  --mask FILE.pgm  --strength X\n"
    "  --lora FILE[:WEIGHT]   may be repeated; then --lora-text-strength X\n"
    "  --vae FILE  --text-encoder FILE, twice for SDXL: CLIP-L, then CLIP-G\n"
    "  --taesd FILE           decodes, and makes the previews\n"
    "  --preview FILE         a PNG that is written again after each step\n"
    "  --prediction NAME      auto, eps or v\n"
    "  --type NAME            quantise on load: q8_0, q5_0, q5_1, q4_0 or q4_1\n"
    "  --precision NAME       f32 or int8\n"
    "  -t THREADS\n"
    "  --max-memory SIZE      a cap, such as 400MiB or 1.5GiB\n"
    "  --memory               print the bytes that the job would take, and stop\n"
    "  --cache FOLDER         for OpenCL's kernels and for spilling\n"
    "  --device NAME          cpu or opencl; then --opencl-library FILE, --retry-opencl, and\n"
    "  --opencl-kernels NAME  auto, tiled or plain\n";

typedef struct {
  impasto_model_options options;
  impasto_job job;
  impasto_lora loras[MAX_LORAS];
  const char *bundle, *output, *preview, *image, *mask;
  int force, only_memory;
} Settings;

static impasto_cancel_token* cancel_token;

static void cancel(int number) {
  signal(number, SIG_DFL); /* a second Ctrl-C ends the program */
  impasto_cancel(cancel_token);
}

static void show_note(void* user, const char* note) {
  (void)user;
  fprintf(stderr, "%s\n", note);
}

static void show_progress(void* user, int32_t stage, int32_t done, int32_t total) {
  static const char* const stages[] = {"Loading", "Encoding", "Sampling", "Decoding"};
  (void)user;
  if (stage != IMPASTO_STAGE_LOADING || done == 0) fprintf(stderr, "%s %d/%d\n", stages[stage], done, total);
}

static void show_preview(void* user, int32_t step, const uint8_t* pixels, int32_t width, int32_t height) {
  const char* path = ((const Settings*)user)->preview;
  (void)step;
  if (!write_png(path, pixels, width, height)) fprintf(stderr, "Cannot write %s: %s.\n", path, strerror(errno));
}

static void refuse(const char* flag, const char* complaint) {
  fprintf(stderr, "%s %s. See impasto-run --help.\n", flag, complaint);
  exit(2);
}

static double real(const char* flag, const char* word) {
  char* end;
  const double value = strtod(word, &end);
  if (!*word || *end) refuse(flag, "takes a number");
  return value;
}

static uint64_t whole(const char* flag, const char* word, uint64_t most) {
  errno = 0;
  const uint64_t value = strtoull(word, NULL, 10);
  if (!*word || word[strspn(word, "0123456789")] || errno || value > most) refuse(flag, "takes a whole number");
  return value;
}

/* Whether two names are the same but for case, spaces and underscores, as "DPM++ 2M" and "dpm++2m" are. */
static int same_name(const char* one, const char* other) {
  for (;; ++one, ++other) {
    one += strspn(one, " _"), other += strspn(other, " _");
    if (tolower(*one & 255) != tolower(*other & 255)) return 0;
    if (!*one) return 1;
  }
}

/* The place of a word among others, which end in NULL. */
static int32_t choice(const char* flag, const char* word, const char* const* choices) {
  for (int32_t index = 0; choices[index]; ++index) {
    if (same_name(word, choices[index])) return index;
  }
  refuse(flag, "has no such choice");
  return 0;
}

/* 3GiB and 3G are powers of 1024, and 3GB is a power of 1000. */
static uint64_t amount(const char* flag, const char* word) {
  static const char* const units[] = {"", "b", "", "k", "kib", "kb", "m", "mib", "mb", "g", "gib", "gb"};
  char* unit;
  const double number = strtod(word, &unit);
  for (int index = 0; index < 12 && number > 0; ++index) {
    double bytes = number;
    for (int power = 0; power < index / 3; ++power) bytes *= index % 3 == 2 ? 1000 : 1024;
    if (same_name(unit, units[index]) && bytes >= 1024 && bytes < 1e18) return (uint64_t)bytes;
  }
  refuse(flag, "takes an amount with its unit, such as 400MiB");
  return 0;
}

/* FILE[:WEIGHT]. What follows a drive's colon is no number, so it stays in the path. */
static void set_lora(impasto_lora* lora, char* word) {
  char *colon = strrchr(word, ':'), *end = NULL;
  const double weight = colon ? strtod(colon + 1, &end) : 1;
  if (colon && colon[1] && !*end) *colon = 0, lora->strength = lora->text_strength = weight;
  lora->path = word;
}

#define IS(name) (!strcmp(flag, name))
#define WHOLE (int32_t)whole(flag, word, INT32_MAX)
#define CHOICE(...) choice(flag, word, (const char* const[]){__VA_ARGS__, NULL})

/* clang-format off */
static int set_switch(Settings* own, const char* flag) {
  if (IS("--force")) own->force = 1;
  else if (IS("--memory")) own->only_memory = 1;
  else if (IS("--retry-opencl")) own->options.retry_opencl = 1;
  else return 0;
  return 1;
}

static int set_option(impasto_model_options* options, const char* flag, const char* word) {
  if (IS("--vae")) options->vae = word;
  else if (IS("-m") || IS("--model")) options->checkpoint = word;
  else if (IS("--text-encoder")) *(options->text_encoder ? &options->text_encoder_2 : &options->text_encoder) = word;
  else if (IS("--precision")) options->int8 = CHOICE("auto", "f32", "fp32", "int8") == 3;
  else if (IS("--taesd")) options->taesd = word;
  else if (IS("--type")) options->weight_type = word;
  else if (IS("--cache")) options->cache_folder = word;
  else if (IS("--opencl-library")) options->opencl_library = word;
  else if (IS("-t") || IS("--threads")) options->threads = WHOLE;
  else if (IS("--max-memory")) options->max_memory = amount(flag, word);
  else if (IS("--prediction")) options->prediction = CHOICE("auto", "eps", "v");
  else if (IS("--device")) options->device = CHOICE("cpu", "opencl", "auto") % 2;
  else if (IS("--opencl-kernels")) options->opencl_kernels = CHOICE("auto", "tiled", "plain");
  else return 0;
  return 1;
}

static int set_job(Settings* own, const char* flag, char* word) {
  impasto_job* job = &own->job;
  impasto_lora* lora = job->lora_count ? &own->loras[job->lora_count - 1] : NULL;
  if (IS("--bundle")) own->bundle = word;
  else if (IS("-o") || IS("--output")) own->output = word;
  else if (IS("--preview")) own->preview = word;
  else if (IS("-i") || IS("--image")) own->image = word;
  else if (IS("--mask")) own->mask = word;
  else if (IS("-n") || IS("--negative") || IS("--negative-prompt")) job->negative_prompt = word;
  else if (IS("-W") || IS("--width")) job->width = WHOLE;
  else if (IS("-H") || IS("--height")) job->height = WHOLE;
  else if (IS("--steps")) job->steps = WHOLE;
  else if (IS("--clip-skip")) job->clip_skip = WHOLE;
  else if (IS("-s") || IS("--seed")) job->seed = whole(flag, word, UINT64_MAX);
  else if (IS("--cfg-scale")) job->cfg_scale = real(flag, word);
  else if (IS("--strength")) job->strength = real(flag, word);
  else if (IS("--sampler")) job->sampler = CHOICE("euler", "euler_a", "dpm++2m", "lcm");
  else if (IS("--scheduler")) job->schedule = word;
  else if (IS("--rng")) job->rng = CHOICE("philox", "cpu");
  else if (IS("--lora") && job->lora_count < MAX_LORAS) set_lora(&own->loras[job->lora_count++], word);
  else if (IS("--lora-text-strength") && lora) lora->text_strength = real(flag, word);
  else return 0;
  return 1;
}
/* clang-format on */

static void read_settings(Settings* own, int count, char** words) {
  impasto_model_options_init(&own->options, sizeof own->options);
  impasto_job_init(&own->job, sizeof own->job);
  for (int index = 0; index < MAX_LORAS; ++index) impasto_lora_init(&own->loras[index], sizeof own->loras[index]);
  own->options.on_note = show_note;
  own->job.loras = own->loras, own->job.on_progress = show_progress, own->job.user = own;
  own->output = "picture.png";
  own->job.prompt = NULL;
  for (int at = 1; at < count; ++at) {
    const char* flag = words[at];
    if (IS("--help")) exit(fputs(kUsage, stdout) < 0);
    if (flag[0] != '-' || (IS("--") && ++at < count)) {
      if (own->job.prompt) refuse(words[at], "is a second prompt: put the prompt in quotes");
      own->job.prompt = words[at];
    } else if (!set_switch(own, flag)) {
      if (++at >= count) refuse(flag, "is not an option, or lacks its value");
      if (!set_option(&own->options, flag, words[at]) && !set_job(own, flag, words[at])) {
        refuse(flag, "is not an option here");
      }
    }
  }
  if (!own->job.prompt || !own->bundle || !own->options.checkpoint) refuse("A prompt, --bundle and -m", "are needed");
  own->job.taesd_decodes = own->job.taesd_previews = own->options.taesd != NULL;
  if (own->preview) own->job.on_preview = show_preview;
  if (!own->force && !own->only_memory && (file_exists(own->output) || (own->preview && file_exists(own->preview)))) {
    refuse("An output", "exists: name another, or pass --force");
  }
}

static int complain(const char* message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

/* Runs the job, and returns the exit status. */
static int draw(impasto_model* model, Settings* own) {
  impasto_job* job = &own->job;
  uint64_t bytes;
  uint8_t* image = own->image ? read_netpbm(own->image, job->width, job->height, 3) : NULL;
  uint8_t* mask = own->mask ? read_netpbm(own->mask, job->width, job->height, 1) : NULL;
  uint8_t* pixels = NULL;
  const size_t size = (size_t)job->width * (size_t)job->height * 3;
  int status = 0;
  job->image = image, job->mask = mask;
  if (!own->image != !image || !own->mask != !mask) {
    status = complain("The image must be a binary PPM file and the mask a binary PGM file, of the job's size.");
  } else if (impasto_job_memory(model, job, &bytes)) {
    status = complain(impasto_last_error());
  } else if (own->only_memory) {
    printf("%llu\n", (unsigned long long)bytes);
  } else if (impasto_generate(model, job, pixels = malloc(size), size)) {
    status = complain(impasto_last_error());
  } else if (!write_png(own->output, pixels, job->width, job->height)) {
    status = fprintf(stderr, "Cannot write %s: %s.\n", own->output, strerror(errno)) != 0;
  } else {
    printf("%s, on %s\n", own->output, impasto_model_device(model));
  }
  free(image), free(mask), free(pixels);
  return status;
}

int main(int count, char** words) {
  static Settings own;
  impasto_bundle* bundle = NULL;
  impasto_model* model = NULL;
  words = utf8_arguments(&count, words);
  read_settings(&own, count, words);
  own.job.cancel = cancel_token = impasto_cancel_token_new();
  signal(SIGINT, cancel);

  int status;
  if (impasto_bundle_open(own.bundle, &bundle) || impasto_model_open(bundle, &own.options, &model)) {
    status = complain(impasto_last_error());
  } else {
    if (!own.job.width && !own.job.height) impasto_bundle_size(bundle, 0, &own.job.width, &own.job.height);
    status = draw(model, &own);
  }
  signal(SIGINT, SIG_DFL);
  impasto_cancel_token_free(cancel_token);
  impasto_model_free(model);
  impasto_bundle_free(bundle);
  return status;
}
