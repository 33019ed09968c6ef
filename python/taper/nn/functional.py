"""The layers as functions, with PyTorch's arguments. Many are operators as they stand."""

from ..ops import aten as _aten
from ._functional.activation import *  # noqa: F403
from ._functional.grouped import *  # noqa: F403
from ._functional.lookup import *  # noqa: F403
from ._functional.loss import *  # noqa: F403
from ._functional.normalization import *  # noqa: F403
from ._functional.pooling import *  # noqa: F403
from ._functional.resampling import *  # noqa: F403
from ._linear_cross_entropy import linear_cross_entropy as linear_cross_entropy

linear = _aten.linear
bilinear = _aten.bilinear
conv1d = _aten.conv1d
conv2d = _aten.conv2d
conv3d = _aten.conv3d
conv_transpose1d = _aten.conv_transpose1d
conv_transpose2d = _aten.conv_transpose2d
conv_transpose3d = _aten.conv_transpose3d
gelu = _aten.gelu
glu = _aten.glu
prelu = _aten.prelu
softplus = _aten.softplus
sigmoid = _aten.sigmoid
logsigmoid = _aten.log_sigmoid
tanh = _aten.tanh
hardshrink = _aten.hardshrink
softshrink = _aten.softshrink
relu_ = _aten.relu_
elu_ = _aten.elu_
selu_ = _aten.selu_
celu_ = _aten.celu_
leaky_relu_ = _aten.leaky_relu_
rrelu_ = _aten.rrelu_
hardtanh_ = _aten.hardtanh_
threshold_ = _aten.threshold_
layer_norm = _aten.layer_norm
group_norm = _aten.group_norm
rms_norm = _aten.rms_norm
pixel_shuffle = _aten.pixel_shuffle
pixel_unshuffle = _aten.pixel_unshuffle
channel_shuffle = _aten.channel_shuffle
native_channel_shuffle = _aten.native_channel_shuffle
conv_tbc = _aten.conv_tbc
pad = _aten.pad
one_hot = _aten.one_hot
scaled_dot_product_attention = _aten.scaled_dot_product_attention
cosine_similarity = _aten.cosine_similarity
pairwise_distance = _aten.pairwise_distance
pdist = _aten.pdist
