from dist_pref.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
