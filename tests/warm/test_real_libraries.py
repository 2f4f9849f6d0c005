"""Real libraries give the same answers in every mode."""

import os

import pytest

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        os.environ.get("MINISERVE_TEST_MODELS") != "1",
        reason="needs large libraries and a model: set MINISERVE_TEST_MODELS=1",
    ),
]

# For each: the imports, the constructor with its warm-up, and the inference.
PROGRAMS = {
    "torch": (
        "import torch",
        """
        torch.manual_seed(0)
        torch.set_num_threads(2)
        self.net = torch.nn.Linear(1000, 1000)
        self.infer = lambda: [self.net(torch.ones(200, 1000)).sum().item(), torch.get_num_threads()]
        """,
    ),
    "transformers": (
        "from transformers import pipeline",
        """
        name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        self.pipeline = pipeline("sentiment-analysis", name)
        self.infer = lambda: self.pipeline(["Fast.", "Slow and wrong."] * 8, batch_size=16)
        """,
    ),
    "sklearn": (
        "from sklearn import datasets, ensemble",
        """
        data, labels = datasets.load_digits(return_X_y=True)
        self.trees = ensemble.HistGradientBoostingClassifier(max_iter=5).fit(data, labels)
        self.infer = lambda: self.trees.predict_proba(data)[:3].tolist()
        """,
    ),
    "tokenizers": (
        "import huggingface_hub, tokenizers",
        """
        path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        self.tokenizer = tokenizers.Tokenizer.from_file(path)
        self.infer = lambda: [one.ids for one in self.tokenizer.encode_batch(["A text."] * 500)][:2]
        """,
    ),
    "onnxruntime": (
        "import huggingface_hub, numpy, onnxruntime",
        """
        path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        self.session = onnxruntime.InferenceSession(path)
        ids = numpy.ones((4, 16), dtype="int64")
        inputs = {"input_ids": ids, "attention_mask": ids, "token_type_ids": 0 * ids}
        self.infer = lambda: self.session.run(None, inputs)[0][0, 0, :8].tolist()
        """,
    ),
}


@pytest.mark.parametrize("library", PROGRAMS)
def test_every_mode_gives_the_same_answers_after_a_warm_up(app, library):
    top, init = PROGRAMS[library]
    init += "self.infer()"
    answers = []
    for mode in ("off", "libraries", "model"):
        app.serve(top, "self.infer()", init, warm_start=mode)
        answers += [app.value(), app.next_value()]
        if mode == "libraries" and library in ("torch", "transformers", "sklearn"):
            assert app.warm_start()["last_start"] == "libraries"
            assert "imports some libraries itself" not in app.warm_start()["note"]
    assert answers == [answers[0]] * 6
    if library == "onnxruntime":
        assert "a native thread of onnxruntime" in app.warm_start()["note"]
    else:
        assert app.warm_start()["last_start"] == "model", app.warm_start()["note"]


@pytest.mark.parametrize("mode", ["libraries", "model"])
def test_replicas_draw_other_numbers_from_torch_unless_it_was_seeded(app, mode):
    methods = "def after_fork(self):\n    self.draw = torch.rand(1).item()"
    app.serve("import torch", "self.draw", methods=methods, warm_start=mode)
    assert app.value() != app.next_value()
    app.serve("import torch", "self.draw", "torch.manual_seed(7)", methods, warm_start=mode)
    assert app.value() == app.next_value()
    assert app.warm_start()["last_start"] == mode
