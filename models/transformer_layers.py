"""The layers of transformers and ConvNeXt that Keras 2 and 3 do not have in common.

Their weights are float32, and their outputs have the input's dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from models.layers import tf_variable

InitializerFactory = Callable[[str], Any]  # From a weight's name to its Keras initializer.


class ConvertibleLayer(layers.Layer):
    """A layer that can be converted to a built-in Keras layer, for export as a Keras file.

    Subclasses implement `create_weights` and `to_builtin`.
    """

    def __init__(self, initializer_for: InitializerFactory, name: str) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self.initializer_for = initializer_for

    def build(self, input_shape: Sequence[int]) -> None:
        self.example_shape = tuple(input_shape[1:])  # The input's shape without the batch axis.
        self.create_weights(self.example_shape[-1])

    def create_weights(self, width: int) -> None:
        """Creates the weights, for an input whose last axis has size `width`."""
        raise NotImplementedError

    def to_builtin(self) -> layers.Layer:
        """Returns a built-in layer that computes the same at this input shape, with its weights.

        It must not be a nested model: cloning a layer into one makes Keras 2 loop for ever.
        """
        raise NotImplementedError

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def _add_parameter(self, name: str, shape: tuple[int, ...]) -> Any:
        return self.add_weight(name=name, shape=shape, initializer=self.initializer_for(name))

    def _add_bias(self, name: str, size: int) -> Any:
        return self.add_weight(name=name, shape=(size,), initializer="zeros")

    def _build_with_weights(
        self, builtin: layers.Layer, weights: list[np.ndarray], num_inputs: int = 1
    ) -> layers.Layer:
        """Builds `builtin` for this layer's input shape, sets its weights, and returns it."""
        inputs = [keras.Input(self.example_shape)] * num_inputs
        builtin(*inputs)
        builtin.set_weights(weights)
        return builtin


class TokenDense(ConvertibleLayer):
    """A dense layer on [batch, tokens, width], computed as one 2D matrix product.

    Keras 3's Dense uses a batched product, which stores a kernel gradient for each image.
    """

    def __init__(
        self, units: int, activation: str | None, initializer_for: InitializerFactory, name: str
    ) -> None:
        super().__init__(initializer_for, name)
        self.units = units
        self.activation = activation

    def create_weights(self, width: int) -> None:
        self.kernel = self._add_parameter("kernel", (width, self.units))
        self.bias = self._add_bias("bias", self.units)

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        activation = keras.activations.get(self.activation)
        return activation(_linear(x, self.kernel, self.bias))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)

    def to_builtin(self) -> layers.Layer:
        dense = layers.Dense(self.units, self.activation, name=self.name)
        return self._build_with_weights(dense, self.get_weights())


class SelfAttention(ConvertibleLayer):
    """Multi-head self-attention. The softmax is float32, since bfloat16 loses its small terms.

    Pass the input twice. `value` is ignored, but Keras's MultiHeadAttention needs it when it
    replaces this layer.
    """

    def __init__(self, num_heads: int, initializer_for: InitializerFactory, name: str) -> None:
        super().__init__(initializer_for, name)
        self.num_heads = num_heads

    def create_weights(self, width: int) -> None:
        self.qkv_kernel = self._add_parameter("qkv_kernel", (width, 3 * width))
        self.qkv_bias = self._add_bias("qkv_bias", 3 * width)
        self.proj_kernel = self._add_parameter("proj_kernel", (width, width))
        self.proj_bias = self._add_bias("proj_bias", width)

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, value: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self._attend(*self._project(x))

    def _project(self, x: tf.Tensor) -> list[tf.Tensor]:
        """Returns the queries, keys and values, each as [batch, heads, tokens, head_dim]."""
        _, num_tokens, width = x.shape
        qkv = _linear(x, self.qkv_kernel, self.qkv_bias)
        qkv = tf.reshape(qkv, [-1, num_tokens, 3 * self.num_heads, width // self.num_heads])
        return tf.split(tf.transpose(qkv, [0, 2, 1, 3]), 3, axis=1)

    def _attend(self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        head_dim = queries.shape[-1]
        scores = tf.matmul(queries * head_dim**-0.5, keys, transpose_b=True)
        attention = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), values.dtype)
        y = tf.transpose(tf.matmul(attention, values), [0, 2, 1, 3])
        return _linear(y, self.proj_kernel, self.proj_bias)

    def to_builtin(self) -> layers.Layer:
        width = self.example_shape[-1]
        head_dim = width // self.num_heads
        qkv_kernel, qkv_bias, proj_kernel, proj_bias = self.get_weights()[:4]
        qkv_kernel = qkv_kernel.reshape(width, 3, self.num_heads, head_dim)
        qkv_bias = qkv_bias.reshape(3, self.num_heads, head_dim)
        weights = []
        for index in range(3):  # Query, key and value.
            weights += [qkv_kernel[:, index], qkv_bias[index]]
        weights += [proj_kernel.reshape(self.num_heads, head_dim, width), proj_bias]
        attention = layers.MultiHeadAttention(self.num_heads, head_dim, name=self.name)
        return self._build_with_weights(attention, weights, num_inputs=2)


class AttentionPooling(SelfAttention):
    """Pools the tokens `value` into one. The only query is that of a learned token.

    `x` is any one token. It is ignored, but Keras's MultiHeadAttention needs it when it replaces
    this layer.
    """

    def create_weights(self, width: int) -> None:
        super().create_weights(width)
        self.query_token = self._add_parameter("query_token", (1, width))

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, value: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        _, keys, values = self._project(value)
        return self._attend(tf.cast(self._query(), value.dtype), keys, values)

    def _query(self) -> tf.Tensor:
        query, _, _ = self._project(tf_variable(self.query_token)[None])
        return query

    def to_builtin(self) -> layers.Layer:
        """The query's kernel is zero, so that its bias is the query, whatever the input."""
        attention = super().to_builtin()
        query_kernel, query_bias, *others = attention.get_weights()
        query = self._query().numpy().reshape(query_bias.shape)
        attention.set_weights([np.zeros_like(query_kernel), query, *others])
        return attention


class LayerScale(ConvertibleLayer):
    """Multiplies each channel by a learned factor."""

    def __init__(self, initial_value: float, axis: int, name: str) -> None:
        super().__init__(lambda _: keras.initializers.Constant(initial_value), name)
        self.axis = axis

    def create_weights(self, width: int) -> None:
        input_shape = (1, *self.example_shape)  # `axis` counts the batch axis.
        self.gamma = self._add_parameter("gamma", (input_shape[self.axis],))

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        broadcast_shape = [1] * x.shape.rank
        broadcast_shape[self.axis] = -1
        return x * tf.reshape(tf.cast(tf_variable(self.gamma), x.dtype), broadcast_shape)

    def to_builtin(self) -> layers.Layer:
        """Returns a frozen batch norm. With mean 0 and variance + epsilon = 1, it only scales."""
        [gamma] = self.get_weights()
        mean = np.zeros_like(gamma)
        variance = np.full_like(gamma, 0.5)
        batch_norm = layers.BatchNormalization(
            self.axis, epsilon=0.5, center=False, trainable=False, name=self.name
        )
        return self._build_with_weights(batch_norm, [gamma, mean, variance])


class Tokens(ConvertibleLayer):
    """Turns a grid of patch embeddings into a sequence, and adds the position embeddings.

    The sequence is the class token, if any, the register tokens, then the patches. The position
    embeddings are stored for `grid_size` x `grid_size` patches, after that of the class token, so
    the weights fit every image size. They are resized with constant matrices, which compile on a
    TPU.
    """

    def __init__(
        self,
        grid_size: int,
        antialias: bool,
        has_class_token: bool,
        num_registers: int,
        initializer_for: InitializerFactory,
        name: str,
    ) -> None:
        super().__init__(initializer_for, name)
        self.grid_size = grid_size
        self.antialias = antialias
        self.num_class_tokens = int(has_class_token)
        self.num_registers = num_registers
        self.num_prefix_tokens = self.num_class_tokens + num_registers

    def create_weights(self, width: int) -> None:
        if self.num_class_tokens:
            self.cls_token = self._add_parameter("cls_token", (1, width))
        num_positions = self.num_class_tokens + self.grid_size**2
        self.pos_embed = self._add_parameter("pos_embed", (num_positions, width))
        if self.num_registers:
            self.reg_token = self._add_parameter("reg_token", (self.num_registers, width))

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        _, rows, columns, width = x.shape
        patches = tf.reshape(x, [-1, rows * columns, width])
        # Zeros hold the places of the class token and the registers, which the sum then fills.
        padded = tf.pad(patches, [[0, 0], [self.num_prefix_tokens, 0], [0, 0]])
        return padded + tf.cast(self._learned_embeddings(), x.dtype)

    def _learned_embeddings(self) -> tf.Tensor:
        """Returns [tokens, width]: the class token, the registers, then each patch's position."""
        class_position, patch_positions = tf.split(
            tf_variable(self.pos_embed), [self.num_class_tokens, self.grid_size**2]
        )
        patch_positions = self._resize_to_input(patch_positions)
        embeddings = []
        if self.num_class_tokens:
            embeddings.append(class_position + tf_variable(self.cls_token))
        if self.num_registers:
            embeddings.append(tf_variable(self.reg_token))
        embeddings.append(patch_positions)
        return tf.concat(embeddings, 0)

    def _resize_to_input(self, positions: tf.Tensor) -> tf.Tensor:
        """Interpolates the position embeddings from the stored grid to that of the input."""
        rows, columns, width = self.example_shape
        if rows == columns == self.grid_size:
            return positions
        for side in (rows, columns):  # The transpose puts the columns first, and then the rows.
            matrix = tf.constant(_bicubic_matrix(self.grid_size, side, self.antialias), tf.float32)
            positions = tf.matmul(matrix, tf.reshape(positions, [self.grid_size, -1]))
            positions = tf.transpose(tf.reshape(positions, [side, -1, width]), [1, 0, 2])
        return tf.reshape(positions, [rows * columns, width])

    def compute_output_shape(self, input_shape: Any) -> Any:
        batch_size, rows, columns, width = input_shape
        return (batch_size, self.num_prefix_tokens + rows * columns, width)

    def to_builtin(self) -> layers.Layer:
        """Returns an einsum layer, whose bias is the learned embeddings.

        Its one-hot kernel moves each patch to its index in the sequence.
        """
        embeddings = self._learned_embeddings().numpy()
        rows, columns, _ = self.example_shape
        num_tokens = len(embeddings)
        one_hot = np.eye(num_tokens, dtype=np.float32)[-(rows * columns) :]
        kernel = one_hot.reshape(rows, columns, num_tokens)
        einsum = layers.EinsumDense(
            "bhwc,hwt->btc", embeddings.shape, bias_axes="tc", name=self.name
        )
        return self._build_with_weights(einsum, [kernel, embeddings])


def _linear(x: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
    """Returns `x @ kernel + bias` in the dtype of `x`, as [batch, tokens, units]."""
    kernel = tf.cast(tf_variable(kernel), x.dtype)
    bias = tf.cast(tf_variable(bias), x.dtype)
    rows = tf.reshape(x, [-1, kernel.shape[0]])
    # The reshape keeps oneDNN from fusing the bias into the product, which makes it slower.
    products = tf.reshape(tf.matmul(rows, kernel), [-1, x.shape[1], kernel.shape[1]])
    return tf.nn.bias_add(products, bias)


def _bicubic_matrix(old_size: int, new_size: int, antialias: bool) -> np.ndarray:
    """Returns the [new_size, old_size] matrix of PyTorch's bicubic interpolation along one axis.

    `antialias` changes the kernel and the handling of the edges, so it matters when enlarging too.
    """
    centres = (np.arange(new_size)[:, None] + 0.5) * old_size / new_size - 0.5
    if antialias:
        # As in Pillow, the kernel widens when shrinking, and taps beyond the edge are left out.
        kernel_scale = max(1, old_size / new_size)
        weights = _cubic_kernel((np.arange(old_size) - centres) / kernel_scale, a=-0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    # Taps beyond the edge read the value at the edge.
    taps = np.arange(-2, old_size + 2)
    source_of_tap = np.eye(old_size)[taps.clip(0, old_size - 1)]
    return _cubic_kernel(taps - centres, a=-0.75) @ source_of_tap


def _cubic_kernel(distances: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic convolution kernel, with its parameter `a`."""
    x = np.abs(distances)
    near = (a + 2) * x**3 - (a + 3) * x**2 + 1
    far = a * (x**3 - 5 * x**2 + 8 * x - 4)
    return np.select([x <= 1, x < 2], [near, far])
