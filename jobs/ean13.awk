BEGIN {
    code = ARGV[1]
    for (place = 1; place <= 12; place++)
        sum += substr(code, place, 1) * (place % 2 ? 1 : 3)
    wanted = (10 - sum % 10) % 10
    if (length(code) != 13 || substr(code, 13) + 0 != wanted) {
        print code " should be 13 digits that end in " wanted > "/dev/stderr"
        exit 1
    }
    print "valid"
}
