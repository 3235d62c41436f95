import tensorflow as tf

from hparams import make_config
from input_pipeline import input_fn, serving_input_receiver_fn
from training import model_fn

config = make_config("resnet9", "data.data_dir=data,data.num_classes=4,train.batch_size=32")
tpu = tf.compat.v1.estimator.tpu
estimator = tpu.TPUEstimator(
    model_fn,
    config=tpu.RunConfig(model_dir="my-run"),
    params={"config": config},
    use_tpu=False,
    train_batch_size=config.train.batch_size,
    export_to_tpu=False,
)
estimator.train(input_fn, max_steps=2)
estimator.export_saved_model("my-export", serving_input_receiver_fn(config))
