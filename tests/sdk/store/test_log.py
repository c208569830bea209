import time

from sdk.store.log import log_files, read_log


def line(text, age=0):
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(time.time() - age))},000 {text}\n"


def write(path, *lines):
    with path.open("a") as file:
        file.writelines(lines)


def texts(page):
    return [each.rpartition(",000 ")[2] for each in page.lines]


def test_since_goes_by_the_age_of_a_line_and_keeps_its_traceback(tmp_path):
    older, newer = log_files(tmp_path)
    write(older, line("a", 9000), "ValueError: old\n", line("b", 3000))
    write(newer, line("c", 60), "ValueError: new\n", line("d"))
    assert texts(read_log(tmp_path, 100, 3600)) == ["b", "c", "ValueError: new", "d"]
    assert texts(read_log(tmp_path, 1, 3600)) == ["d"]
    assert not read_log(tmp_path, 100, 3600).gap
    assert read_log(tmp_path, 100, 10**12).gap


def test_pages_give_each_line_once_across_a_rotation_and_a_half_written_line(tmp_path):
    older, newer = log_files(tmp_path)
    assert read_log(tmp_path, 100).end is None
    write(newer, *(line(f"{n} é" + "x" * 80) for n in range(500)), line("half")[:-3])
    seen, page = [], read_log(tmp_path, 1000)
    assert page.more
    while page.lines:
        seen += texts(page)
        page = read_log(tmp_path, 1, after=page.end)
    assert [int(each.split()[0]) for each in seen] == list(range(500))

    write(newer, "lf\n")
    newer.replace(older)
    write(newer, line("next"))
    page = read_log(tmp_path, 1, after=page.end)
    assert (texts(page), page.gap, page.more) == (["half", "next"], False, False)

    for text in ("lost", "kept", "last"):
        newer.replace(older)
        write(newer, line(text))
    page = read_log(tmp_path, 1, after=page.end)
    assert (texts(page), page.gap) == (["kept", "last"], True)
