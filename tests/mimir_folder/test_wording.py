"""The rules that take the reader's place where a small model cannot be trusted."""

import pytest

from triptych.mimir import extra_wording as wording
from triptych.mimir.processing_context import read_segments
from triptych.mimir.processing_requests import parse_decision

ROW = {
    "amount": 1000, "refund_amount": 20.5, "budget": 1200, "items": 3, "discount": "7%", "waitMinutes": 90, "tip": None,
    "order_id": 7,
    "ship_date": "2024-03-15", "model": "iPhone 12", "weight": "n/a", "text": "It came late, and the box was open.",
}  # fmt: skip


def computed(question, row=ROW, **decision):
    asked = {"type": "yes_no", "question": question} | decision
    return wording.computed(parse_decision(asked), list(read_segments(row)))


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("Nice 👍🏽👍🏽", "Nice (thumbs up, good)"),
        ("❤️", "(love it)"),
        ("a 🐈", "a (cat)"),
        ("⭐⭐", "(2 stars)"),
        ("x < 3, y ≥ 4, z<=5", "x less than 3, y at least 4, z at most 5"),
        ("<b>€5</b> 你好。", "<b>€5</b> 你好。"),
    ],
)
def test_unknown_signs_become_words(text, read):
    assert " ".join(wording.spelled_out(text, "€".__eq__).split()) == read


@pytest.mark.parametrize(
    ("negated", "plain"),
    [
        ("Is this NOT about luggage?", "Is this about luggage?"),
        ("Isn't this a complaint?", "Is this a complaint?"),
        ("Is that not a complaint?", "Is that a complaint?"),
        ("Doesn’t the writer make a suggestion?", "Does the writer make a suggestion?"),
        ("Is the amount not between 1 and 5?", "Is the amount between 1 and 5?"),
        ("Won't they come back?", "Will they come back?"),
        ("Does the writer not want to leave?", "Does the writer want to leave?"),
        ("Does the writer make no suggestion?", "Does the writer make a suggestion?"),
        ("Does it have no errors?", "Does it have errors?"),
        ("Is there no address?", "Is there an address?"),
        ("Does the review lack a rating?", "Does the review have a rating?"),
        ("Does the review fail to mention food?", "Does the review mention food?"),
        ("Is it false that the writer is angry?", "Is it true that the writer is angry?"),
        ("Is it true that the writer is not angry?", "Is it true that the writer is angry?"),
        ("Is this about something other than luggage?", "Is this about luggage?"),
        ("We do not count bags. Is this never about delays?", "We do not count bags. Is this about delays?"),
    ],
)
def test_a_negated_question_is_the_opposite_of_the_plain_one(negated, plain):
    assert wording.without_negation(negated) == (plain, True)


@pytest.mark.parametrize(
    "question",
    [
        "Do they say that the card is not working?",
        "Is the intent to say I don't know?",
        "Is this about something missing or not working?",
        "Does the customer complain about not getting a refund?",
        "Does the review mention not paying?",
        "Does the review mention a lack of support?",
        "Is this spam or not?",
        "Is this not a complaint but a question?",
        'Does it say "do not call"?',
        "Is the amount no more than 5?",
    ],
)
def test_a_negation_of_only_a_part_is_left_to_the_reader(question):
    assert wording.without_negation(question) == (question, False)


def test_two_negations_cancel():
    assert wording.without_negation("Is this not unrelated to bags?") == ("Is this related to bags?", False)


@pytest.mark.parametrize(
    ("question", "holds"),
    [
        ("Is the amount over 1000?", False),
        ("Is the amount over $999.99?", True),
        ("Is amount ≥ 1,000?", True),
        ("amount<=999", False),
        ("Is the amount 1k or more?", True),
        ("Is the amount 1000 dollars or less?", True),
        ("Is the amount no more than 1000?", True),
        ("Is the amount between 500 and 1000?", True),
        ("Is the amount under 10 or over 2000?", False),
        ("Is the amount exactly 1000?", True),
        ("Is the amount 1000?", True),
        ("Is the amount != 1000?", False),
        ("Is the amount above -5?", True),
        ("Is the amount negative?", False),
        ("Is the refund amount over 100?", False),
        ("Is the amount less than the budget?", True),
        ("Did the customer pay an amount over 5?", True),
        ("Are there more than two items?", True),
        ("Is the amount over 5 and are there at least 4 items?", False),
        ("Is the discount above 5%?", True),
        ("Was the wait longer than 60 minutes?", True),
        ("Was it shipped before 2024-03-15?", False),
        ("Is the ship date on or before March 15th, 2024?", True),
        ("Is the date after 1 March 2024?", True),
        ("Was it shipped after March 2024?", False),
        ("Was it shipped in 2024?", True),
        ("Was it sent since 2024-03?", True),
        ("Was it shipped between 2024-01-01 and 2024-03-14?", False),
    ],
)
def test_a_comparison_is_exact(question, holds):
    assert computed(question) == [not holds, holds]


@pytest.mark.parametrize(
    "question",
    [
        "Is the tip over 5?",
        "Is the weight over 5?",
        "Is the discount over 0.05?",
        "Is the amount above average?",
        "Is the amount around 999?",
        "Is the amount outside 5 to 10?",
        "Is the amount over a thousand?",
        "Is the amount over 5 lakh?",
        "Is the amount from Germany over 5?",
        "Is the amount over 1.000,50?",
        "Is the amount over twice the budget?",
        "Is the amount plus the budget over 5?",
        "Is this a complaint about an amount over 5?",
        "Is the amount over 5 and the writer angry?",
        "Was the wait longer than 1 hour?",
        "Is the ship date before 03/04/2024?",
        "Is the ship date before 2024-02-31?",
        "Was it shipped more than 30 days ago?",
        "Is the ship date a Monday?",
    ],
)
def test_a_comparison_that_cannot_be_exact_is_refused(question):
    with pytest.raises(wording.Unanswerable):
        computed(question)


@pytest.mark.parametrize(
    "question",
    [
        "Is the model an iPhone 12?",
        "Do they complain about the amount?",
        "Did it take over 2 hours?",
        "Does it mention events in 2019?",
        "Is the remark on the amount negative?",
        "Is the order over 2 days late?",
        "Are they upset over the amount?",
        "Does the text say that one of the items broke?",
        "May the amount surprise them today?",
    ],
)
def test_any_other_question_is_the_readers(question):
    assert computed(question) is None


def test_options_that_are_ranges_are_exact_too():
    ranges = {"type": "choice", "options": ["under 100", "100-999", "1000+"]}
    assert computed("How large is the amount?", **ranges) == [False, False, True]
    assert computed("Which amount?", type="choice", options=["under 5", "other"]) == [False, True]
    with pytest.raises(wording.Unanswerable, match="2 of the options"):
        computed("Which amount?", type="choice", options=["up to 1000", "at least 1000"])


def test_a_question_names_columns_by_their_words():
    kinds = {"amount": "number", "refund_amount": "number", "created_at": "datetime", "Country": "text"}
    assert wording.named_columns("Is the refund amount fair for the country?", kinds) == ["refund_amount", "Country"]
    assert wording.named_columns("Is it from before 2020?", kinds) == ["created_at"]
    assert wording.named_columns("Is this about a refund?", kinds) == []


def test_a_question_becomes_a_statement():
    assert wording.statement("What does this belong to?", "sport") == "This belongs to sport."
    assert wording.statement("How does the guest feel about it?", "good") == "The guest feels good about it."
    assert wording.statement("What is the cause of it?", "rain") == "The cause of it is rain."
    assert wording.statement("Which team should handle this?", "sales") == "Which team should handle this? sales"
    assert wording.statement("Which team takes this?", "sales", stands_alone=True) == "This text is about sales."


@pytest.mark.parametrize(
    ("question", "said"),
    [
        ("Does the writer make a suggestion?", "The writer makes a suggestion."),
        ("Does the guest really want it?", "The guest does really want it."),
        ("does this ticket have a date", "This ticket has a date."),
        ("Refunds count too. Is it about money?", "Refunds count too. It is about money."),
        ("Is the customer service bad?", None),
        ("Is the isle of dogs in London?", None),
        ("Angry?", None),
    ],
)
def test_a_question_is_affirmed_only_if_its_subject_is_plain(question, said):
    assert wording.affirmation(question) == said


def test_only_a_person_who_is_the_questions_subject_speaks():
    assert wording.with_speaker("How does the Guest feel?", "Cold.") == 'The guest says: "Cold."'
    for question in ("Is the customer service bad?", "Is the customer's bag lost?", "Does it thank the guest?"):
        assert wording.with_speaker(question, "Cold.") == "Cold."


def test_levels_that_say_only_how_much_borrow_the_questions_word():
    assert wording.rating_ends("How urgent is it?", ["5", "3", "1"]) == ["very urgent", "not urgent"]
    assert wording.rating_ends("How urgent is it?", ["low", "medium", "high"]) == ["not urgent", "very urgent"]
    assert wording.rating_ends("How good is it?", ["bad", "fair", "good"]) == ["bad", "good"]
    assert wording.rating_ends("Stars?", ["1", "2", "3"]) == []


def test_catch_alls():
    def found(*options):
        return wording.catch_alls(parse_decision({"type": "choice", "question": "Which?", "options": options}))

    assert found("Other", "something_else", "None of the above", "other: all the rest", "bags") == [0, 1, 2, 3]
    assert found("mother", "other people's accounts", "unknown charge") == found("other", "none") == []
    assert found("not spam", "spam") == [0]
