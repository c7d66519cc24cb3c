// examples/quickstart.c: causal attention within packed documents, with ALiBi, from C.
#include <flexattn/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kHeads = 2, kTokens = 1000, kDim = 64 };

static float q[kHeads][kTokens][kDim], k[kHeads][kTokens][kDim];
static float v[kHeads][kTokens][kDim], out[kHeads][kTokens][kDim];
static int32_t doc[kTokens];
static float slopes[kHeads] = {0.5F, 0.25F};

static flexattn_error error;

static void check(flexattn_status status) {
  if (status != FLEXATTN_OK) {
    fprintf(stderr, "%s: %s\n", flexattn_status_name(status), error.message);
    exit(1);
  }
}

static flexattn_tensor view(void* data) {
  return (flexattn_tensor){
      .data = data, .dtype = FLEXATTN_F32, .rank = 4, .sizes = {1, kHeads, kTokens, kDim}};
}

int main(void) {
  for (int i = 600; i < kTokens; ++i) {
    doc[i] = 1;  // Two documents, of 600 and 400 tokens.
  }
  v[0][600][0] = 1;

  const flexattn_capture tables[] = {
      {"doc", {.data = doc, .dtype = FLEXATTN_I32, .rank = 1, .sizes = {kTokens}}},
      {"slopes", {.data = slopes, .dtype = FLEXATTN_F32, .rank = 1, .sizes = {kHeads}}}};
  flexattn_mask_mod* packed = NULL;
  flexattn_score_mod* alibi = NULL;
  check(flexattn_mask_mod_parse("(q >= kv) & (doc[q] == doc[kv])", tables, 2, &packed, &error));
  check(flexattn_score_mod_parse("score + slopes[h] * (kv - q)", tables, 2, &alibi, &error));

  const flexattn_block_mask_options grid = {
      .struct_size = sizeof grid, .q_len = kTokens, .kv_len = kTokens};
  flexattn_block_mask* mask = NULL;
  flexattn_block_mask_info info = {.struct_size = sizeof info};
  check(flexattn_block_mask_create(packed, &grid, &mask, &error));
  check(flexattn_block_mask_get_info(mask, &info, &error));

  const flexattn_attention_options options = {
      .struct_size = sizeof options, .score_mod = alibi, .block_mask = mask};
  const flexattn_tensor tq = view(q), tk = view(k), tv = view(v), tout = view(out);
  check(flexattn_attention(&tq, &tk, &tv, &tout, &options, &error));

  // Prints: 62% skipped, out = 0.38
  printf("%.0f%% skipped, out = %.2f\n", info.sparsity, out[0][601][0]);

  flexattn_block_mask_free(mask);
  flexattn_score_mod_free(alibi);
  flexattn_mask_mod_free(packed);
  return 0;
}
