from mrcnn.io.markup import text_table


def test_numbers_are_right_aligned_and_names_stay_as_they_are():
    rows = [["class", "objects", "AP"], ["007", 1200, 0.5], ["猫\n1e3", 3, None]]
    assert text_table(rows).splitlines() == [
        "class   objects     AP",
        "007        1200  0.500",
        "猫 1e3        3      -",
    ]


def test_a_table_may_have_only_its_header():
    assert text_table([["class", "AP"]]) == "class  AP"
