"""The Flax networks of the Jacobian rows."""

import flax.linen as nn
import jax.numpy as jnp


class CNN(nn.Module):
    features: tuple[int, ...] = (32, 64)
    hidden: int = 256
    classes: int = 10

    @nn.compact
    def __call__(self, x):
        for features in self.features:
            x = nn.relu(nn.Conv(features, (3, 3), 2, padding=1)(x))
        x = nn.relu(nn.Dense(self.hidden)(x.reshape(len(x), -1)))
        return nn.Dense(self.classes)(x)


class Block(nn.Module):
    heads: int
    causal: bool

    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0]) if self.causal else None
        x += nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1])(hidden), None


class Transformer(nn.Module):
    """A classifier or, without `classes`, a language model with tied embeddings."""

    layers: int = 2
    width: int = 256
    vocabulary: int = 8000
    classes: int | None = 10
    scanned: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed, length = nn.Embed(self.vocabulary, self.width), tokens.shape[1]
        places = self.param("places", nn.initializers.normal(0.02), (length, self.width))
        x, settings = embed(tokens) + places, (self.width // 64, self.classes is None)
        if self.scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, **axes, length=self.layers)(*settings)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = Block(*settings)(x)
        x = nn.LayerNorm()(x)
        return nn.Dense(self.classes)(x.mean(axis=1)) if self.classes else embed.attend(x)


class ResNet18(nn.Module):
    """For 32×32 images. In training mode its BatchNorm mixes the examples."""

    training: bool
    classes: int = 10

    @nn.compact
    def __call__(self, x):
        def layer(x, features, size, stride):
            x = nn.Conv(features, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not self.training)(x)

        x = nn.relu(layer(x, 64, 3, 1))
        for features in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = features // x.shape[-1]
            branch = layer(nn.relu(layer(x, features, 3, stride)), features, 3, 1)
            x = nn.relu(branch + (x if stride == 1 else layer(x, features, 1, stride)))
        return nn.Dense(self.classes)(jnp.mean(x, axis=(1, 2)))
