from onward._pool.recovery.remedies import Change, Remedies
from onward._protocol.incidents import Lessons
from onward._protocol.remedies import Remedy

LOAD, EAGER, NO_P2P, SHARE = Remedy.LOWER_LOAD, Remedy.EAGER, Remedy.NO_P2P, Remedy.LOWER_MEMORY_SHARE


def faults_at(remedies, rows_passed, options=(LOAD, EAGER)):
    changes = (remedies.if_it_recurs("x", at, options, passed=at, round_rows=100) for at in rows_passed)
    return [change for change in changes if change != Change()]


def test_rare_faults_change_nothing():
    assert faults_at(Remedies(Lessons()), range(0, 100_000, 5000)) == []


def test_a_remedy_that_does_not_help_is_undone_and_not_tried_again():
    lessons = Lessons()
    changes = faults_at(Remedies(lessons), range(0, 3000, 100))
    assert changes == [Change((), LOAD), Change((LOAD,), EAGER), Change((EAGER,), None)]
    assert lessons.remedies == []


def test_a_remedy_that_helps_is_kept_and_taken_further():
    changes = faults_at(Remedies(Lessons()), [0, 10, 20, 100, 200, 300], options=[LOAD])
    assert changes == [Change((), LOAD)] * 2


def test_faults_that_a_row_explains_make_no_pattern_and_leave_no_remedy():
    remedies = Remedies(Lessons())
    faults_at(remedies, [1, 2])
    remedies.explained([1, 2])
    assert faults_at(remedies, [3]) == []
    remedies.now("y", 4, [EAGER])
    assert remedies.retract([4]) == Change((EAGER,))


def test_urgent_remedies_take_turns_and_a_switch_gets_one_try():
    remedies = Remedies(Lessons())
    changes = [remedies.now("x", incident, [LOAD, SHARE, NO_P2P]) for incident in range(5)]
    assert [change.applied for change in changes] == [LOAD, SHARE, NO_P2P, LOAD, SHARE]
    assert changes[3].undone == (NO_P2P,)
