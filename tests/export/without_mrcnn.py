"""`python without_mrcnn.py MODEL IMAGES.npz OUT.npz`: run an exported model where mrcnn cannot be imported."""

import json
import sys

import numpy as np

sys.modules["mrcnn"] = None
model, images, out = sys.argv[1:]
if model.endswith(".onnx"):
    sys.modules["tensorflow"] = None
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])

    def detect(image):
        return dict(zip([x.name for x in session.get_outputs()], session.run(None, {"image": image}), strict=True))

else:
    import tensorflow as tf

    loaded = tf.saved_model.load(model)
    names = [name.decode() for name in loaded.signatures["names"]()["class_names"].numpy()]

    def detect(image):
        return loaded.signatures["serving_default"](image=image)


results = {f"{name}/{key}": x for name, image in np.load(images).items() for key, x in detect(image).items()}
np.savez(out, class_names=names, **results)
