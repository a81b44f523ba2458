import pytest

from warmroute.insights.dates import date_changed

DATES = """
2026-03-09 | 2026-03-10
2026/12/31 | 2027/01/01
3/9/26 | 3/10/26
09.03.2026 | 10.03.2026
20260309 | 20260310
2026-03-09T14:05:30.123Z | 2026-03-09T14:05:30.871Z
2026-03-09 14:05:30 +0100 | 2026-03-09 14:05:31 +0100
2026-W11 | 2026-W12
1773065130 | 1773065190
9:59 AM | 10:00 AM
11:05 am | 11:05 pm
3pm | 4pm
14h05 | 14h06
14.05 Uhr | 14.06 Uhr
Monday | Tuesday
March 9th | March 10th
March 2026 | April 2026
Mon Mar 09 2026 | Tue Mar 10 2026
Mon Mar  9 14:05:30 UTC 2026 | Tue Mar 10 14:05:30 UTC 2026
Saturday, March 14, 2026 | Sunday, March 15, 2026
the 31st of March 2026 | the 1st of April 2026
09-Mar-2026 | 10-Mar-2026
Montag, den 9. März 2026 | Dienstag, den 10. März 2026
mardi 31 mars 2026 | mercredi 1er avril 2026
lunes, 9 de marzo de 2026 | martes, 10 de marzo de 2026
segunda-feira, 9 de março de 2026 | terça-feira, 10 de março de 2026
понедельник, 9 марта 2026 г. | вторник, 10 марта 2026 г.
maanantaina 9. maaliskuuta 2026 | tiistaina 10. maaliskuuta 2026
9 Mart 2026 Pazartesi | 10 Mart 2026 Salı
2026. március 9. | 2026. március 10.
2026年3月9日 | 2026年3月10日
二〇二六年三月九日 | 二〇二六年三月十日
令和8年3月9日（月） | 令和8年3月10日（火）
14時05分 | 14時06分
2026년 3월 9일 | 2026년 3월 10일
٩ مارس ٢٠٢٦ | ١٠ مارس ٢٠٢٦
सोमवार, 9 मार्च 2026 | मंगलवार, 10 मार्च 2026
9 มีนาคม 2569 | 10 มีนาคม 2569
ngày 9 tháng 3 năm 2026 | ngày 10 tháng 3 năm 2026
the year is 2026 | the year is 2027
"""
OTHERS = """
version 1.2.3 | version 1.2.4
10.0.0.1:8000 | 10.0.0.1:8001
main.py:12:30 | main.py:12:31
App.java:12:30 | App.java:12:31
main.c:12:30 | main.c:13:30
Step 3 of 2000 | Step 4 of 2000
3 files changed | 4 files changed
you may 2 | you must 2
budget 2026 tokens | budget 2025 tokens
commit 20ab31f | commit 20ab32f
cwd /srv/a on 2026-03-09 | cwd /srv/b on 2026-03-09
2026-03-09 on main | 2026-03-09 on next
2026-03-09. | 2026-03-09!
time: 12 ms | time: 14 ms
"""


def pairs(table):
    return [line.split(" | ") for line in table.strip().splitlines()]


@pytest.mark.parametrize("frame", ["{}", "You are helpful.\nNow: {}\nBe brief."])
@pytest.mark.parametrize(("old", "new"), pairs(DATES))
def test_a_date_or_time(old, new, frame):
    assert date_changed(frame.format(old), frame.format(new))


@pytest.mark.parametrize(("old", "new"), pairs(OTHERS))
def test_something_else(old, new):
    assert not date_changed(f"Note: {old} Be brief.", f"Note: {new} Be brief.")
