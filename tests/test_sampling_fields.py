"""Each route's sampling fields reach the protocol's field of the same meaning."""

from router_adapter.jobs import Job
from router_adapter.messages import write_check
from router_adapter.routes.sampling import SamplingBody
from router_adapter.routes.tgi import Parameters


def test_tgis_frequency_penalty_is_not_openais():
    check = write_check(Job(sampling=Parameters(frequency_penalty=0.5).sampling()), 1)
    assert check.request.parameters.frequency_penalty == 0.5
    assert check.options.answer_count_penalty == 0

    job = SamplingBody(frequency_penalty=0.5, presence_penalty=0.25).sampling_job()
    check = write_check(job, 1)
    assert check.request.parameters.frequency_penalty == 0
    assert check.options.answer_count_penalty == 0.5
    assert check.options.answer_presence_penalty == 0.25
