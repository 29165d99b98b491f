#include "pictures.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
/* It has to come second. */
#include <shellapi.h>

#define WIDE(text) widened(text, (wchar_t[4096]){0})

static wchar_t* widened(const char* text, wchar_t* room) {
  MultiByteToWideChar(CP_UTF8, 0, text, -1, room, 4095);
  return room;
}

static FILE* open_file(const char* path, const char* mode) { return _wfopen(WIDE(path), WIDE(mode)); }
static int move_file(const char* from, const char* to) {
  return MoveFileExW(WIDE(from), WIDE(to), MOVEFILE_REPLACE_EXISTING);
}
static void remove_file(const char* path) { _wremove(WIDE(path)); }

char** utf8_arguments(int* count, char** words) {
  wchar_t** wide = CommandLineToArgvW(GetCommandLineW(), count);
  words = calloc((size_t)*count + 1, sizeof *words);
  for (int index = 0; index < *count; ++index) {
    const int bytes = 3 * (int)wcslen(wide[index]) + 1;
    WideCharToMultiByte(CP_UTF8, 0, wide[index], -1, words[index] = malloc((size_t)bytes), bytes, NULL, NULL);
  }
  return words;
}
#else
static FILE* open_file(const char* path, const char* mode) { return fopen(path, mode); }
static int move_file(const char* from, const char* to) { return !rename(from, to); }
static void remove_file(const char* path) { remove(path); }

char** utf8_arguments(int* count, char** words) { return (void)count, words; }
#endif

int file_exists(const char* path) {
  FILE* file = open_file(path, "rb");
  return file ? (fclose(file), 1) : errno != ENOENT;
}

/* The header's next number, and the space after it. */
static long header_number(FILE* file) {
  long number = 0;
  int each = fgetc(file);
  for (int in_comment = 0; each != EOF && (in_comment || each == '#' || isspace(each)); each = fgetc(file)) {
    in_comment = each == '#' || (in_comment && each != '\n');
  }
  for (; isdigit(each) && number < 1 << 20; each = fgetc(file)) number = 10 * number + (each - '0');
  return number;
}

uint8_t* read_netpbm(const char* path, int32_t width, int32_t height, int channels) {
  FILE* file = open_file(path, "rb");
  if (!file) return NULL;
  const size_t size = (size_t)width * (size_t)height * (size_t)channels;
  const int suits = fgetc(file) == 'P' && fgetc(file) == (channels == 3 ? '6' : '5') && header_number(file) == width &&
                    header_number(file) == height && header_number(file) == 255;
  uint8_t* pixels = suits ? malloc(size) : NULL;
  if (pixels && fread(pixels, 1, size, file) != size) free(pixels), pixels = NULL;
  fclose(file);
  return pixels;
}

typedef struct {
  FILE* file;
  uint32_t crc;
} Png;

static void put(Png* png, const void* data, size_t bytes) {
  for (size_t at = 0; at < bytes; ++at) {
    png->crc ^= ((const uint8_t*)data)[at];
    for (int bit = 0; bit < 8; ++bit) png->crc = png->crc >> 1 ^ (png->crc & 1) * 0xedb88320;
  }
  fwrite(data, 1, bytes, png->file);
}

static void put_number(Png* png, uint32_t n) {
  put(png, (uint8_t[]){(uint8_t)(n >> 24), (uint8_t)(n >> 16), (uint8_t)(n >> 8), (uint8_t)n}, 4);
}

static void start_chunk(Png* png, const char* kind, uint32_t bytes) {
  put_number(png, bytes);
  png->crc = ~0u;
  put(png, kind, 4);
}

/* A zlib stream with one stored block for each row. */
static void put_rows(Png* png, const uint8_t* pixels, uint32_t row_bytes, uint32_t rows) {
  const uint32_t n = row_bytes + 1;
  uint32_t sum = 1, sums = 0;
  start_chunk(png, "IDAT", 2 + rows * (5 + n) + 4);
  put(png, "\x78\x01", 2);
  for (uint32_t row = 0; row < rows; ++row, pixels += row_bytes) {
    put(png, (uint8_t[]){row == rows - 1, (uint8_t)n, (uint8_t)(n >> 8), (uint8_t)~n, (uint8_t)(~n >> 8), 0}, 6);
    put(png, pixels, row_bytes);
    for (uint32_t at = 0; at < n; ++at) sum = (sum + (at ? pixels[at - 1] : 0)) % 65521, sums = (sums + sum) % 65521;
  }
  put_number(png, sums << 16 | sum);
  put_number(png, ~png->crc);
}

int write_png(const char* path, const uint8_t* pixels, int32_t width, int32_t height) {
  char staged[4096];
  if (snprintf(staged, sizeof staged, "%s.partial", path) >= (int)sizeof staged) return errno = ENAMETOOLONG, 0;
  Png png = {open_file(staged, "wb"), 0};
  if (!png.file) return 0;
  put(&png, "\x89PNG\r\n\x1a\n", 8);
  start_chunk(&png, "IHDR", 13);
  put_number(&png, (uint32_t)width), put_number(&png, (uint32_t)height), put(&png, "\x08\x02\0\0\0", 5);
  put_number(&png, ~png.crc);
  put_rows(&png, pixels, 3 * (uint32_t)width, (uint32_t)height);
  start_chunk(&png, "IEND", 0);
  put_number(&png, ~png.crc);
  const int failed = ferror(png.file);
  if (!fclose(png.file) && !failed && move_file(staged, path)) return 1;
  const int cause = errno;
  remove_file(staged);
  return errno = cause, 0;
}
