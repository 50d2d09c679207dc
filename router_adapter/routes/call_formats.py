"""What a model writes around a tool call's `{"name": ..., "arguments": {...}}`."""

from collections.abc import Mapping
from typing import NamedTuple

# Llama 3's template teaches `parameters`.
OPENING = r'\{{"name": "({name})", "(?:arguments|parameters)": '


class CallFormat(NamedTuple):
    """By default, the JSON is all of the answer."""

    # In llguidance's Lark: the rule `marker`, which comes before a call, and `free`, which is an
    # answer that may or may not hold a `call`.
    rules: str = r"""
marker: ""
free: call | TEXT?
TEXT: /(?s: ?[^{ ].*|  .*| )/"""
    marker: str = ""  # a regex for the marker, as the answer's text has it
    lead: str = " ?"  # a regex for the text between the marker and the JSON
    tail: str = ""  # what follows the JSON
    marker_text: str = ""  # if text may come before a call, what tells where that begins
    may_begin: str = r" ?(\{|\Z)"  # otherwise, a regex that the start of a call's answer matches


def call_format(tokens: Mapping[str, int]) -> CallFormat:
    """`tokens` are the control tokens that the model's chat template writes."""
    if "<tool_call>" in tokens:  # Qwen's, after Hermes
        thinking = [f"<[{tokens[name]}]>" for name in ("<think>", "</think>") if name in tokens]
        thoughts = f"(({' | '.join(thinking)}) TEXT?)*" if thinking else ""
        rules = f"""
marker: <[{tokens["<tool_call>"]}]>
free: TEXT? {thoughts} call?
TEXT: /(?s:.+)/ & ~/(?s:.*<tool_call>.*)/"""
        return CallFormat(
            rules, marker="<tool_call>", lead=r"\n", tail="\n", marker_text="<tool_call>"
        )
    if "[TOOL_CALLS]" in tokens and "[ARGS]" not in tokens:  # Mistral's, while it was JSON
        rules = rf"""
marker: <[{tokens["[TOOL_CALLS]"]}]>
free: call | TEXT?
TEXT: /(?s:.+)/ & ~/(?s:(\[TOOL_CALLS\])? ?\[\{{"name": .*)/"""
        marker = r"(?:\[TOOL_CALLS\])?"  # it is there only if special tokens are kept
        may_begin = marker + r" ?(\[?\Z|\[\{)"
        return CallFormat(rules, marker=marker, lead=r" ?\[", tail="]", may_begin=may_begin)
    return CallFormat()
