"""scaled_dot_product_attention accepts and refuses the masks that PyTorch's does."""

import needs
import pytest

torch = needs.package("torch")

from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402

from flexattn.torch import scaled_dot_product_attention  # noqa: E402

Q, K, V = torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("sizes", [(3, 5), (1, 2), (2, 5), (3, 4), (4, 4), (1, 5)])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias(bias, sizes, is_causal):
    arguments = (Q[:, :, :3], K, V, bias(*sizes), 0.0, is_causal)
    try:
        expected = torch.nn.functional.scaled_dot_product_attention(*arguments)
    except (RuntimeError, ValueError) as error:
        with pytest.raises(type(error), match="CausalBias"):
            scaled_dot_product_attention(*arguments)
    else:
        torch.testing.assert_close(scaled_dot_product_attention(*arguments), expected)


def test_the_mask_of_an_empty_call_is_checked():
    with pytest.raises(RuntimeError, match="does not broadcast"):
        scaled_dot_product_attention(Q[:, :, :0], K, V, torch.ones(2, 4))
