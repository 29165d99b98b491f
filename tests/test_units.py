import random

from impasto._units import format_need, format_room, parse_bytes


def test_a_printed_need_is_enough_and_never_reads_as_the_room_that_it_exceeds():
    draw = random.Random(0)
    for _ in range(2000):
        need = int(2 ** draw.uniform(20, 38))
        enough = parse_bytes(format_need(need))
        assert need <= enough < 1.1 * need
        assert parse_bytes(format_room(need - 1)) < enough
        assert parse_bytes(format_room(enough)) == enough
