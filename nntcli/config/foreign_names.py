"""Translations of Keras and PyTorch names, which error messages use to suggest nntcli's names.

Letter case and underscores do not matter. A row without a `native` name marks something that nntcli
lacks, so that it is not taken for a misspelling: `prelu` is not `relu`.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Row(NamedTuple):
    foreign: str  # one or more names, separated by spaces
    native: str = ""
    settings: Mapping[str, str] = {}  # other keys that the same section needs
    note: str = ""
    section: str = ""  # the section to move the key to, if it is found in another
    only_in: str = ""  # the layer types or sections in which a key has this meaning


def _activation(foreign: str, function: str) -> Row:
    return Row(foreign, "activation", {"activation": function})


LOGITS_NOTE = "The loss is still computed from the logits."
POOLING_1D_NOTE = "A sequence is C:1:W, so give 'pool_size' as 1,N."
UNSUPPORTED_ACTIVATIONS = "PReLU RReLU CELU GLU Softsign Softmin LogSigmoid Exponential"
UNSUPPORTED_LOSSES = """mae L1Loss mean_absolute_error mape mean_absolute_percentage_error msle
    mean_squared_logarithmic_error rmse Huber HuberLoss SmoothL1Loss hinge log_cosh CTCLoss"""

LAYER_TYPES = (
    Row("Dense Linear LazyLinear fc", "fully_connected"),
    Row("InputLayer", "input"),
    Row("Convolution2D LazyConv2d conv convolution cnn", "conv2d"),
    Row("Convolution1D LazyConv1d", "conv1d"),
    Row("ConvTranspose2d Convolution2DTranspose", "conv2dtranspose"),
    Row("SeparableConv2D", note="Use a conv2d with `groups`, then one with a 1,1 kernel."),
    Row("ZeroPadding1D ZeroPadding2D ZeroPad1d ZeroPad2d ConstantPad1d ConstantPad2d", "pad"),
    Row("ReflectionPad1d ReflectionPad2d", "pad", {"mode": "reflect"}),
    Row("ReplicationPad1d ReplicationPad2d", "pad", {"mode": "edge"}),
    Row("CircularPad1d CircularPad2d", "pad", {"mode": "wrap"}),
    Row("Cropping1D Cropping2D narrow", "slice"),
    Row("MaxPool2d MaxPooling2D MaxPool MaxPooling", "pooling2d", {"pooling": "max"}),
    Row("AvgPool2d AveragePooling2D AvgPool AveragePooling", "pooling2d", {"pooling": "average"}),
    Row("MaxPool1d MaxPooling1D", "pooling2d", {"pooling": "max"}, POOLING_1D_NOTE),
    Row("AvgPool1d AveragePooling1D", "pooling2d", {"pooling": "average"}, POOLING_1D_NOTE),
    Row(
        "GlobalAveragePooling2D GlobalAvgPool2D GlobalAveragePooling1D GlobalAvgPool1D",
        "pooling2d",
        {"pooling": "global_average", "flatten": "true"},
    ),
    Row(
        "GlobalMaxPooling2D GlobalMaxPool2D GlobalMaxPooling1D GlobalMaxPool1D",
        "pooling2d",
        {"pooling": "global_max", "flatten": "true"},
    ),
    Row(
        "AdaptiveAvgPool2d AdaptiveAvgPool1d",
        "pooling2d",
        {"pooling": "global_average"},
        "Its output size is 1.",
    ),
    Row(
        "AdaptiveMaxPool2d AdaptiveMaxPool1d",
        "pooling2d",
        {"pooling": "global_max"},
        "Its output size is 1.",
    ),
    Row("BatchNorm BatchNorm1d BatchNorm2d bn", "batch_normalization"),
    Row("LayerNorm", "layer_normalization"),
    Row("RMSNorm", "rms_normalization"),
    Row("GroupQueryAttention GroupedQueryAttention", "multi_head_attention"),
    Row("PositionEmbedding", "positional_embedding"),
    Row("SinePositionEncoding", "positional_encoding"),
    Row("RotaryEmbedding rope", note="Set 'rotary_base' in the multi_head_attention layer."),
    Row("UnitNormalization", "preprocess_l2norm"),
    Row("Normalization Normalize", note="Give 'mean' and 'std', or 'standardize', in train_set."),
    Row("Rescaling", "rescale"),
    Row("RandomFlip", "preprocess_flip"),
    Row("RandomHorizontalFlip", "preprocess_flip", {"flip_direction": "horizontal"}),
    Row("RandomVerticalFlip", "preprocess_flip", {"flip_direction": "vertical"}),
    Row("RandomTranslation", "preprocess_translate"),
    Row(
        "RandomCrop RandomResizedCrop RandomZoom RandomRotation RandomBrightness RandomContrast "
        "ColorJitter",
        note="Set 'augment' in the model section.",
    ),
    Row("UpSampling2D Upsample UpsamplingNearest2d", "upsample2d", {"upsample": "nearest"}),
    Row("Resizing interpolate", "resize"),
    Row("UpsamplingBilinear2d", "resize", {"method": "bilinear", "coordinates": "align_corners"}),
    Row("clamp clamp_min clamp_max clip_by_value", "clip"),
    Row("Hardtanh", "clip", {"min": "-1", "max": "1"}),
    Row("SimpleRNN", "rnn"),
    Row("SimpleRNNCell", "rnncell"),
    Row("Bidirectional BiLSTM", "lstm", {"bidirectional": "true"}),
    Row("TimeDistributed", note="Set 'distribute' on the layer itself."),
    Row("Concatenate cat", "concat"),
    Row("Unflatten view", "reshape"),
    Row("Transpose", "permute"),
    Row("chunk", "split"),
    Row("mul", "multiply"),
    Row("sub", "subtract"),
    Row("div", "divide"),
    Row("bmm", "matmul"),
    _activation("ReLU", "relu"),
    _activation("ReLU6", "relu6"),
    _activation("Sigmoid", "sigmoid"),
    _activation("Tanh", "tanh"),
    _activation("Softmax", "softmax"),
    _activation("SiLU swish", "swish"),
    _activation("GELU", "gelu"),
    _activation("ELU", "elu"),
    _activation("SELU", "selu"),
    _activation("Mish", "mish"),
    _activation("Softplus", "softplus"),
    _activation("Hardsigmoid", "hard_sigmoid"),
    _activation("Hardswish", "hard_swish"),
    Row("MSELoss mean_squared_error", "mse"),
    Row(
        "CrossEntropyLoss cross_entropy categorical_crossentropy sparse_categorical_crossentropy",
        "cross_softmax",
        note="It applies the softmax itself.",
    ),
    Row(
        "BCELoss BCEWithLogitsLoss binary_crossentropy",
        "cross_sigmoid",
        note="It applies the sigmoid itself.",
    ),
    Row("KLDivLoss kl_divergence", "kld", note="It takes probabilities, not their logarithms."),
    Row("Conv3d ConvTranspose1d Conv1DTranspose MaxPool3d MaxPooling3D UpSampling1D"),
    Row("GroupNorm GroupNormalization InstanceNorm2d"),
    Row("Dropout1d Dropout2d SpatialDropout1D SpatialDropout2D AlphaDropout EmbeddingBag"),
    Row("sinh cosh asin acos atan rsqrt reduce_max reduce_min Lambda ann dnn"),
    Row(UNSUPPORTED_ACTIVATIONS),
    Row(UNSUPPORTED_LOSSES),
)

KEYS = (
    # Keys of layers.
    Row("units out_features hidden_size output_dim neurons num_classes", "unit"),
    Row(
        "unit units out_features num_classes classes",
        note="Name the layer of the backbone that it is for, as in 'fc.unit'.",
        only_in="backbone",
    ),
    Row("repeat", note="Only a block can be repeated: write `{repeat: N, layers: [...]}`."),
    Row("negative_slope alpha", "slope"),
    Row("negative_slope", note="Use a leaky_relu layer, with 'slope'."),
    Row("min_val min_value x_min clip_value_min", "min", only_in="clip"),
    Row("max_val max_value x_max clip_value_max", "max", only_in="clip"),
    Row("min_val max_val max_value", note="Use a clip layer, with 'min' and 'max'."),
    Row(
        "padding paddings pad pads pad_width",
        note="Give 'height' as top,bottom and 'width' as left,right.",
        only_in="pad",
    ),
    Row("padding_mode", "mode", only_in="pad"),
    Row("constant_values fill fill_value", "value", only_in="pad"),
    Row("height width output_size", "size", note="It is height,width.", only_in="resize"),
    Row(
        "align_corners",
        "coordinates",
        note="True is 'align_corners', and false is the default.",
        only_in="resize",
    ),
    Row("align_corners", note="Use a resize layer, whose 'coordinates' can be 'align_corners'."),
    Row("mode", "pooling", only_in="pooling2d sequence_pooling"),
    Row("mode interpolation", "method", only_in="resize"),
    Row("scale_factor", "scale", only_in="resize"),
    Row("out_channels num_filters", "filters"),
    Row("kernel_size kernel", "pool_size", only_in="pooling2d"),
    Row("size scale_factor", "kernel_size", only_in="upsample2d"),
    Row("mode interpolation", "upsample", only_in="upsample2d"),
    Row("mode", "flip_direction", only_in="preprocess_flip"),
    Row("strides", "stride"),
    Row("dilation_rate", "dilation"),
    Row("rate p", "dropout_rate", only_in="dropout"),
    Row("dropout", "dropout_rate"),
    Row("dropout dropout_rate", note="Put a dropout layer after this one."),
    Row("input_dim num_embeddings vocab_size", "in_dim"),
    Row("output_dim embedding_dim", "out_dim"),
    Row("key_dim head_dim", "projected_key_dim"),
    Row("num_query_heads num_attention_heads nhead", "num_heads"),
    Row("num_kv_heads", "num_key_value_heads"),
    Row("rope_theta max_wavelength", "rotary_base"),
    Row("rope_scaling rope_type", "rotary_scaling"),
    Row("scale", "score_scale", only_in="multi_head_attention"),
    Row("sequence_length max_position_embeddings", "max_timestep"),
    Row("value_dim", "projected_value_dim"),
    Row("use_causal_mask is_causal", "causal_mask"),
    Row("use_bias bias", "disable_bias", note="Its meaning is the opposite."),
    Row("kernel_initializer embeddings_initializer", "weight_initializer"),
    Row("kernel_regularizer", "weight_regularizer"),
    Row("nonlinearity", "hidden_state_activation"),
    Row("eps rms_norm_eps layer_norm_eps", "epsilon"),
    Row("dim", "axis", note="Axis 1 is C, 2 is H and 3 is W."),
    Row("normalized_shape", "axis", note="Axis 1 is C, 2 is H and 3 is W."),
    Row("dims", "direction"),
    Row("start_dim", "start_dimension"),
    Row("end_dim", "end_dimension"),
    Row("shape", "target_shape", only_in="reshape"),
    Row(
        "shape batch_shape batch_input_shape input_dim input_size",
        "input_shape",
        note="It is C:H:W, without the batch.",
        only_in="input",
    ),
    Row("input inputs", "input_layers"),
    Row("requires_grad", "trainable"),
    Row("frozen freeze", "trainable", note="Its meaning is the opposite."),
    Row(
        "in_features in_channels input_size input_dim input_length num_features embed_dim",
        note="Remove it: sizes follow from the first layer's 'input_shape'.",
    ),
    Row("num_layers", note="Write one layer for each; all but the last need 'return_sequences'."),
    Row("batch_first", note="Remove it: the batch always comes first."),
    Row("data_format", note="Remove it: channels always come first."),
    Row("lr_scale lr_mult lr_multiplier", "learning_rate_factor"),
    # Keys of the other sections.
    Row("lr learning_rate", "learning_rate", section="optimizer"),
    Row("initial_learning_rate base_lr", "learning_rate"),
    Row("lr learning_rate initial_learning_rate max_lr", "max_learning_rate"),
    Row("eta_min min_lr end_learning_rate", "min_learning_rate"),
    Row("T_max T_0 total_iters", "decay_steps", note="It counts batches, not epochs."),
    Row("num_warmup_steps", "warmup_steps"),
    Row("gamma", "decay_rate", only_in="learningratescheduler"),
    Row("milestones boundaries", "iteration", note="It counts batches, not epochs."),
    Row("values", "learning_rate", only_in="learningratescheduler"),
    Row(
        "use_ema ema ema_momentum ema_decay model_ema_decay",
        "average_decay",
        note="It is a number, such as 0.99.",
        section="optimizer",
    ),
    Row("betas", "beta1", note="The second is 'beta2'."),
    Row("momentum", "momentum", {"type": "sgd"}, section="optimizer", only_in="model optimizer"),
    Row(
        "weight_decay",
        "weight_decay",
        {"type": "adamw"},
        section="optimizer",
        only_in="model optimizer",
    ),
    Row("global_clipnorm max_norm max_grad_norm clipnorm", "clip_grad_by_norm", section="model"),
    Row("loss criterion loss_fn loss_function", "loss", section="model"),
    Row("epochs num_epochs max_epochs n_epochs", "epochs", section="model"),
    Row("batch_size", "batch_size", section="model"),
    Row("validation_split val_split", "validation_split", section="model"),
    Row("patience early_stopping", "patience", section="model"),
    Row("pretrained weights", "pretrained", section="model"),
    Row("freeze_before freeze", "freeze_before", section="model"),
    Row("metrics", note="Remove it: the metrics follow from the loss."),
    Row("seed", note="Give it on the command line, as --seed."),
    Row("shuffle", note="Remove it: training shuffles the samples by default."),
    Row("root directory file filepath", "path"),
    Row("target", "label"),
)

ACTIVATIONS = (
    Row("SiLU", "swish"),
    Row("hard_silu", "hard_swish"),
    Row("linear identity null", "none"),
    Row("gelu_tanh gelu_new", "tanh_gelu"),
    Row("quick_gelu", "sigmoid_gelu"),
    Row("log_softmax", note="Add a layer of the type log_softmax."),
    Row("Hardtanh", note="Add a layer of the type clip, with 'min' -1 and 'max' 1."),
    Row("clip clamp", note="Add a layer of the type clip."),
    Row(UNSUPPORTED_ACTIVATIONS),
)

LOSSES = (
    Row("mean_squared_error MSELoss l2", "mse"),
    Row(
        "categorical_crossentropy sparse_categorical_crossentropy CrossEntropyLoss cross_entropy "
        "NLLLoss ce cross_softmax",
        "cross",
        note=f"End the model in a softmax activation. {LOGITS_NOTE}",
    ),
    Row(
        "binary_crossentropy binary_cross_entropy BCELoss BCEWithLogitsLoss bce cross_sigmoid",
        "cross",
        note=f"End the model in a sigmoid activation. {LOGITS_NOTE}",
    ),
    Row("kl_divergence kullback_leibler_divergence KLDivLoss kl_div", "kld"),
    Row(UNSUPPORTED_LOSSES),
)

INITIALIZERS = (
    Row("glorot_uniform glorot xavier", "xavier_uniform"),
    Row("glorot_normal", "xavier_normal"),
    Row("kaiming_uniform", "he_uniform"),
    Row("kaiming_normal kaiming he", "he_normal"),
)

SCHEDULES = (
    Row("ConstantLR", note="For a constant rate, give only the optimizer's 'learning_rate'."),
    Row("ExponentialDecay ExponentialLR", "exponential"),
    Row("PiecewiseConstantDecay MultiStepLR StepLR", "step"),
    Row("PolynomialDecay PolynomialLR LinearLR", "linear"),
    Row(
        "CosineDecay CosineDecayRestarts CosineAnnealingLR CosineAnnealingWarmRestarts",
        "cosine",
        note="It spans the run, or restarts every 'decay_steps' batches.",
    ),
)

SECTIONS = (
    Row("scheduler lr_scheduler schedule lr_schedule", "learning_rate_scheduler"),
    Row("optim", "optimizer"),
    Row("train train_data train_dataset training_data training_set data", "train_set"),
    Row("val valid validation val_set val_data validation_data validation_set", "valid_set"),
    Row("test test_data test_dataset", "test_set"),
    Row("Sequential modules", "layers"),
)

DTYPES = (
    Row("float32 float f32", "fp32"),
    Row("float16 half f16", "fp16"),
    Row("bfloat16 bfloat", "bf16"),
    Row("int8 i8", "qint8"),
    Row("int4 nf4", "q4_0"),
)

TENSOR_TYPES = (
    Row("fp32 float32 float32-float32", "fp32-fp32"),
    Row("fp16 float16 half float16-float16 mixed_float16 16-mixed", "fp16-fp16"),
    Row("bf16 bfloat16 bfloat16-bfloat16 mixed_bfloat16 bf16-mixed", "bf16-bf16"),
    Row("qint8 int8 int8-fp32 int8-int8 qint8-qint8 w8a8", "qint8-fp32"),
    Row("q4_0 int4 int4-fp32 nf4", "q4_0-fp32"),
)

FOREIGN_NAMES: dict[str, tuple[Row, ...]] = {
    "layer type": LAYER_TYPES,
    "key": KEYS,
    "section": SECTIONS,
    "optimizer": (
        Row("Nadam RAdam Adamax ASGD SGDW RMSprop Adagrad Adadelta Adafactor Lion Lamb"),
    ),
    "schedule": SCHEDULES,
    # These translate the values of the keys whose names end in the given word.
    "activation": ACTIVATIONS,
    "loss": LOSSES,
    "initializer": INITIALIZERS,
    "regularizer": (Row("l2", "l2norm"),),
    "pooling": (
        Row("avg mean", "average"),
        Row("avg average", "mean"),
        Row("cls", "first"),
        Row("global_avg", "global_average"),
    ),
    "mode": (Row("replicate", "edge"), Row("circular", "wrap"), Row("zeros", "constant")),
    "method": (Row("linear", "bilinear"), Row("bicubic cubic area trilinear lanczos3 lanczos5")),
    "dtype": DTYPES,
    "type": TENSOR_TYPES,
}
