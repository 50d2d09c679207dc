import pytest

from peers.auto_round_cases import CASES, write_case
from tests.support.quantized import assert_matches_the_record, opened


@pytest.mark.parametrize("case", CASES)
def test_we_read_what_auto_round_writes_as_it_does(tmp_path, case):
    folder = write_case(case, tmp_path / case)
    assert_matches_the_record(opened(folder), folder)
