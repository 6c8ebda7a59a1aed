from kernfuzz.cli import main

main()
