import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import make_request
from tgi_eagle import api


@pytest.fixture(scope="module")
def model(zoo):
    return api.load(zoo.folder("qwen2_5_vl"), draft=zoo.trained_draft("qwen2_5_vl"), speculate=5)


def test_generate_says_what_transformers_says(zoo, model, tmp_path):
    (tmp_path / "picture.png").write_bytes(picture(1))
    answer = model.generate([tmp_path / "picture.png", "What?"], max_new_tokens=30)
    assert answer.tokens == zoo.oracle("qwen2_5_vl").greedy([picture(1), "What?"], 30)
    assert answer.tokens_per_step > 1
    assert len(answer.logprobs) == len(answer.tokens)


def test_a_seed_gives_one_answer_however_the_chat_is_spelt(model):
    sampling = {"max_new_tokens": 20, "temperature": 0.9, "seed": 4}
    first = model.generate("Hello", **sampling)
    assert model.generate([api.Turn("user", ["Hello"])], **sampling, speculate=0).text == first.text
    assert len({model.generate("Hello", **sampling | {"seed": None}).text for _ in range(3)}) > 1


def test_capture_gives_the_states_logits_and_positions_of_a_batch(zoo):
    model = api.load(zoo.folder("qwen2_5_vl"), dtype="float32")
    chats = [chat_parts(images, images) for images in (2, 0, 1)]
    for parts, capture in zip(chats, model.capture(chats, boundaries=[3, 0]), strict=True):
        expected = zoo.oracle("qwen2_5_vl").run(parts, [])
        assert (
            capture.tokens.tolist() == make_request(zoo.target("qwen2_5_vl"), parts).prompt.tokens
        )
        assert torch.equal(capture.positions, expected.positions)
        aux = torch.stack([expected.residuals[3], expected.residuals[0]], dim=1)
        torch.testing.assert_close(capture.aux, aux, atol=2e-4, rtol=2e-4)
        torch.testing.assert_close(capture.logits, expected.logits, atol=2e-4, rtol=2e-4)


def test_mistakes_get_the_public_errors(model):
    with pytest.raises(api.RequestError, match="temperature"):
        model.generate("a", temperature=-1)
    with pytest.raises(api.RequestError, match="not int"):
        model.generate(["a", 1])
    with pytest.raises(api.RequestError, match="from 0 to 4"):
        model.capture(["a"], boundaries=[5])
    with pytest.raises(api.SetupError, match="no such folder"):
        api.load("/no/such/model")


def test_generate_continues_a_final_answer(zoo, model):
    oracle, turns = zoo.oracle("qwen2_5_vl"), [api.Turn("user", "Go"), api.Turn("assistant", "1,")]
    chat = [{"role": turn.role, "content": turn.content} for turn in turns]
    for given, continues in ((None, True), (False, False)):
        inputs = oracle.tokenizer.apply_chat_template(
            chat,
            continue_final_message=continues,
            add_generation_prompt=not continues,
            return_tensors="pt",
        )
        output = oracle.model.generate(**inputs, max_new_tokens=8, do_sample=False)
        answer = model.generate(turns, max_new_tokens=8, continue_final_message=given)
        assert answer.tokens == output[0, inputs["input_ids"].shape[1] :].tolist()


def test_captured_tensors_can_be_trained_on(model):
    chats = [chat_parts(1, 7), "Hello"]
    model.generate(chats[0], max_new_tokens=1)  # its image's features are now in the cache
    for capture in model.capture([*chats, chat_parts(1, 8)]):
        head = torch.nn.Linear(capture.aux[0].numel(), capture.logits.shape[1])
        predicted = head(capture.aux.flatten(1))
        loss = cross_entropy(predicted, capture.tokens) + (predicted * capture.logits).mean()
        loss.backward()
        assert head.weight.grad.abs().sum() > 0
        assert not capture.positions.is_inference()
