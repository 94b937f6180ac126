from hfquant.cli import main

main()
