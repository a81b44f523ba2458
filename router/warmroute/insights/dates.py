"""Whether two texts first differ in a date or a clock time.

Beside a day and a year any word counts as a month, and just before a date that changed any word
counts as its weekday. So names are listed only for the forms that have no year.
"""

import re

from warmroute.insights.wording import common_length

_CONTEXT_CHARS = 80
_WEEKDAY_CHARS = 28

_MONTH = (
    "(?:january|february|march|april|may|june|july|august|september|october|november|december"
    "|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec"
    "|januar|februar|märz|mai|juni|juli|oktober|dezember"
    "|janvier|février|mars|avril|juin|juillet|août|septembre|octobre|novembre|décembre"
    "|enero|febrero|marzo|abril|mayo|junio|julio|agosto|septiembre|octubre|noviembre|diciembre"
    "|janeiro|fevereiro|março|maio|junho|julho|setembro|outubro|novembro|dezembro"
    "|gennaio|febbraio|aprile|maggio|giugno|luglio|settembre|ottobre|dicembre"
    "|января|февраля|марта|апреля|мая|июня|июля|августа|сентября|октября|ноября|декабря)"
)
_WEEKDAY = (
    "(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day"
    "|(?:mon|diens|donners|frei|sams|sonn)tag|mittwoch"
    "|(?:lun|mar|mercre|jeu|vendre|same)di|dimanche"
    "|lunes|martes|miércoles|jueves|viernes|sábado|domingo)"
)
# The last two are the Buddhist and the Hijri era.
_YEAR = r"(?:19\d\d|20\d\d|25\d\d|14\d\d|(?![0-9])\d{4})"
_DAY = r"\d{1,2}(?:st|nd|rd|th|er|º|\.)?"
_WORD = r"[^\s\d,:;=()<>\[\]{}\"]{2,16}"
_OF = r"(?: de| del| of| di)?"
_CLOCK = r"(?:[01]?\d|2[0-4]|(?![0-9])\d\d?)"
_HALF = r" ?[ap]\.?m\b\.?"
_FORMS = (
    rf"{_YEAR}([-/.]) ?\d\d?\1 ?\d\d?(?!\d)(?:[T_]\d[\d:.+Z-]*)?",
    rf"{_YEAR}-(?:W\d\d|[01]\d)\b",
    rf"\d\d?([-/.]) ?\d\d?\2 ?{_YEAR}\b",
    r"\d\d?/\d\d?/\d\d\b|[0-3]\d[.-][01]\d[.-]\d\d\b",
    r"20\d\d[01]\d[0-3]\d(?:[T_-]?\d{4,6}Z?)?\b",
    r"1[6-9]\d{8}(?:\d{3}|\.\d+)?\b",  # Unix time.
    rf"{_CLOCK}:\d\d(?::\d\d(?:[.,]\d+)?)?(?:{_HALF})?(?![\d:])",
    rf"{_CLOCK}(?:\.\d\d)?(?:{_HALF}| Uhr| o'clock)|{_CLOCK} ?h ?\d\d\b",
    rf"{_DAY}{_OF}[ -](?!(?:of|de|di|to|von|sur) ){_WORD}{_OF},?[ -]{_YEAR}\b",
    rf"{_WORD} {_DAY},? {_YEAR}\b",
    rf"{_YEAR}(?:\.| m\.) {_WORD} {_DAY}",
    rf"{_DAY}{_OF}[ -]{_MONTH}\b|{_MONTH}\.?,? +(?:the )?(?:{_YEAR}|{_DAY})\b",
    rf"{_WEEKDAY}\b",
    r"ngày \d+ tháng \d+(?: năm \d+)?",
)
_CJK = (
    r"(?:[\d〇一二三四五六七八九十]{1,4} ?[年月日号時时点분分秒년월일시] ?){2,}"  # noqa: RUF001
    r"|(?:星期|周)[一二三四五六日天]|[月火水木金土日]曜日|[월화수목금토일]요일"
)
_LABELLED = r"\b(?:date|time|today|year)(?: is|:|=) ?\d[\d/.:-]*(?![\d/.:-]| ?(?:ms|s|sec\w*)\b)"
# What precedes a form rules out the middle of a number, a version or `file.py:12:30`.
_NO_FILE = "".join(rf"(?<!\.[a-z]{{{letters}}}:)" for letters in range(1, 6))
_DATE = re.compile(
    rf"(?<![\da-z])(?<!\d[.:]){_NO_FILE}(?:{'|'.join(_FORMS)})|{_CJK}|{_LABELLED}", re.I
)
_BEFORE_DATE = re.compile(r"[^\s\d]*(?:,? [^\s\d]{1,5})?[,.،]? ?")


def date_changed(old: str, new: str) -> bool:
    at = common_length(old, new)
    start = max(at - _CONTEXT_CHARS, 0)
    first, second = (_date_at(t[start : at + _CONTEXT_CHARS], at - start) for t in (old, new))
    return bool(first and second and first != second)


def _date_at(text: str, at: int) -> str:
    """The date that lies at a position, or follows it within the name of a weekday."""
    found = [match for match in _DATE.finditer(text) if match.end() >= at]
    if not found:
        return ""
    gap = text[at : found[0].start()]
    if len(gap) > _WEEKDAY_CHARS or not _BEFORE_DATE.fullmatch(gap):
        return ""
    return found[0][0]
