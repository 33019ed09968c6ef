"""The layers as functions, with PyTorch's arguments. Many are operators as they stand."""

from ..ops import aten as _aten
from ._functional.activation import *  # noqa: F403
from ._functional.lookup import *  # noqa: F403
from ._functional.loss import *  # noqa: F403
from ._functional.normalization import *  # noqa: F403
from ._functional.pooling import *  # noqa: F403
from ._functional.resampling import *  # noqa: F403

linear, bilinear = _aten.linear, _aten.bilinear
conv1d, conv2d, conv3d = _aten.conv1d, _aten.conv2d, _aten.conv3d
conv_transpose1d, conv_transpose2d = _aten.conv_transpose1d, _aten.conv_transpose2d
conv_transpose3d = _aten.conv_transpose3d
gelu, glu, prelu, softplus = _aten.gelu, _aten.glu, _aten.prelu, _aten.softplus
sigmoid, logsigmoid, tanh = _aten.sigmoid, _aten.log_sigmoid, _aten.tanh
hardshrink, softshrink = _aten.hardshrink, _aten.softshrink
relu_, elu_, selu_, celu_ = _aten.relu_, _aten.elu_, _aten.selu_, _aten.celu_
leaky_relu_, rrelu_ = _aten.leaky_relu_, _aten.rrelu_
hardtanh_, threshold_ = _aten.hardtanh_, _aten.threshold_
layer_norm, group_norm, rms_norm = _aten.layer_norm, _aten.group_norm, _aten.rms_norm
pixel_shuffle, pixel_unshuffle = _aten.pixel_shuffle, _aten.pixel_unshuffle
channel_shuffle = _aten.channel_shuffle
pad, one_hot, scaled_dot_product_attention = _aten.pad, _aten.one_hot, _aten.scaled_dot_product_attention
cosine_similarity, pairwise_distance, pdist = _aten.cosine_similarity, _aten.pairwise_distance, _aten.pdist
