from fleetops.supervisor.first_run import DEMO_MODEL
from serving.api.parameters import GenerationParameters
from serving.engine.checkpoint import Checkpoint
from serving.engine.generate.prompts import Prompts
from tests.support.engine import CPU, from_hub


def test_an_answer_ends_at_the_models_end_token_or_a_special_token_given_as_a_stop_string():
    prompts = Prompts(Checkpoint(from_hub(DEMO_MODEL), CPU))

    def ends(**parameters):
        return set(map(prompts.bytes_of, prompts.end_tokens(GenerationParameters(model="m", **parameters))))

    assert ends(stop=["<|im_start|>", "The"]) == {b"<|im_start|>", b"<|im_end|>"}
    assert ends(ignore_eos=True) == set()
