/* Files for impasto-run, by their UTF-8 paths. An app would use its platform's codecs instead. */
#pragma once

#include <stdint.h>

/* main's arguments in UTF-8, which on Windows they are not. */
char** utf8_arguments(int* count, char** words);

int file_exists(const char* path);

/* The pixels of a binary PPM (3 channels) or PGM (1) of just this size, to be freed, or else NULL. */
uint8_t* read_netpbm(const char* path, int32_t width, int32_t height, int channels);

/* Writes RGB pixels as a PNG without compression, which appears whole. Returns 0 and sets errno if it cannot. */
int write_png(const char* path, const uint8_t* pixels, int32_t width, int32_t height);
