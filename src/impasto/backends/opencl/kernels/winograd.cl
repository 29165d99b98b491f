// Winograd's F(SIDE x SIDE, 3 x 3), with the matrices of Lavin and Gray (2016). Always in float.
//
// The result is cut into squares of SIDE x SIDE, and one pass takes `count` of them, from `first`. The transforms
// have one thread for each channel of a square: it holds 36 numbers at most, which a phone's registers can.

#define POINTS (SIDE + 2)
#if SIDE == 2
constant float INPUT_TRANSFORM[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
constant float FILTER_TRANSFORM[4][3] = {{1, 0, 0}, {.5f, .5f, .5f}, {.5f, -.5f, .5f}, {0, 0, 1}};
constant float OUTPUT_TRANSFORM[2][4] = {{1, 1, 1, 0}, {0, 1, -1, -1}};
#elif SIDE == 4
constant float INPUT_TRANSFORM[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                        {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
constant float FILTER_TRANSFORM[6][3] = {{1.f / 4, 0, 0},
                                         {-1.f / 6, -1.f / 6, -1.f / 6},
                                         {-1.f / 6, 1.f / 6, -1.f / 6},
                                         {1.f / 24, 1.f / 12, 1.f / 6},
                                         {1.f / 24, -1.f / 12, 1.f / 6},
                                         {0, 0, 1}};
constant float OUTPUT_TRANSFORM[4][6] = {
    {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
#endif

// Sets `sum` to a matrix's row times `term`, an expression in k. Unrolled, the zeros cost nothing.
#define COMBINE(sum, factors, term) \
  sum = 0.f;                        \
  EACH(k, POINTS) if (factors[k] != 0.f) sum += factors[k] * (term)

// The image, and the top left pixel in it.
INLINE int3 corner_of(const Result *r, int square, int side) {
  int across = CEIL_DIV(r->width, side), down = CEIL_DIV(r->height, side);
  return (int3)(square % across * side, square / across % down * side, square / across / down);
}
