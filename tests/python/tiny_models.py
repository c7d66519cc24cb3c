"""What the tests of tiny random models share. Importing it skips a file without transformers."""

import needs

torch = needs.package("torch")
transformers = needs.package("transformers")
needs.package("flexattn.transformers")

BASE_SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
