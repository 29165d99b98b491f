// Copies `count` tokens of each image, from x's token `source` on to out's token `target` on. A thread takes a quad.
KERNEL copy_tokens(ROWS_OF(x), UPDATES(out), int images, int x_tokens, int out_tokens, int channels, int source,
                   int target, int count) {
  const int quads = CEIL_DIV(channels, 4), index = (int)get_global_id(0);
  const int c = index % quads * 4, token = index / quads % count, image = index / quads / count;
  if (image >= images) return;
  store4(ROW_QUAD(x, image * x_tokens + source + token, c),
         AT(item, out) + ((image * out_tokens + target + token) * channels + c), channels - c);
}
